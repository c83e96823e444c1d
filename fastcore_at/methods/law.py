"""FGSM-LAW: a Bernoulli start, one sign step, a Lipschitz regulariser and gated weight averaging."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from fastcore_at.attacks import Start
from fastcore_at.kernels import lipschitz_ratio
from fastcore_at.kernels.lipschitz import Form
from fastcore_at.methods.base import Averaging, Batch, Method, Outcome
from fastcore_at.methods.network import Network, Output
from fastcore_at.options import NonNegative, Positive, Share

_MANY_CLASSES = {"reference": "start", "gate_threshold": 0.55, "gate_offset": 1.0}


@dataclass(frozen=True, kw_only=True)
class LawPaper(Method):
    summary: ClassVar[str] = "FGSM-LAW as the paper writes it (Eq. 7); a far stronger regulariser than law's"
    paper: ClassVar[str] = "Jia et al., Revisiting and Exploring Efficient Fast Adversarial Training via LAW"
    recipe: ClassVar[dict[str, Any]] = {"cutout": 1 / 8}

    init: Start = "bernoulli"
    init_scale: NonNegative = 0.5
    averaging: Averaging = "auto-ema"
    lipschitz_weight: NonNegative = 14.0
    lipschitz_form: Form = "paper"
    reference: Literal["clean", "start"] = "start"
    gate_reference: Literal["reference", "clean"] = "reference"
    attack_softmax: bool = False

    def passes(self) -> tuple[int, int, int]:
        return 2 + ("clean" in (self.reference, self.gate_reference)), 1, 2

    def loss(self, network: Network, batch: Batch) -> Outcome:
        def attack_loss(output: Output) -> Tensor:
            # The released code hands probabilities to a cross-entropy that expects logits.
            return F.cross_entropy(
                output.logits.softmax(1) if self.attack_softmax else output.logits, batch.y
            )

        start = self.start(batch)
        x_adv, at_start = self.attack_step(network, batch, start, attack_loss, keep=self.reference == "start")
        if self.reference == "clean":
            x_ref, (ref, adv) = batch.x, network.each(batch.x, x_adv)
            before = ref
        else:
            x_ref, ref = start, at_start
            with torch.no_grad():
                before = network(batch.x) if self.gate_reference == "clean" else ref
            adv = network(x_adv)
        ratio = lipschitz_ratio(
            adv.logits, ref.logits, adv.features, ref.features, x_adv, x_ref, self.lipschitz_form
        )
        loss = torch.add(self.cross_entropy(adv.logits, batch.y), ratio, alpha=self.lipschitz_weight)
        return Outcome(loss, adv.logits, before.logits, {"lipschitz": ratio})


@dataclass(frozen=True, kw_only=True)
class Law(LawPaper):
    summary: ClassVar[str] = "FGSM-LAW with its authors' released settings"
    recipe: ClassVar[dict[str, Any]] = {"cutout": 1 / 8, "milestones": (99 / 110, 104 / 110)}
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "cifar100": {
            **_MANY_CLASSES,
            "lipschitz_weight": 42.0,
            "smoothing": 0.5,
            "ema_decay": 0.9998,
            "epochs": 100,
            "schedule": "cyclic",
            "peak_at": 0.2,
        },
        "tiny-imagenet": {
            **_MANY_CLASSES,
            "lipschitz_weight": 38.0,
            "smoothing": 0.7,
            "model": "preactresnet18",
            "cutout": 6 / 64,
            "pad": 0,
            "flip": False,
            "clip_norm": 10.0,
        },
    }

    smoothing: Share = 0.3
    gate_threshold: Positive = 0.82
    gate_inclusive: bool = False
    lipschitz_weight: NonNegative = 12.0
    lipschitz_form: Form = "authors"
    reference: Literal["clean", "start"] = "clean"
    attack_softmax: bool = True
