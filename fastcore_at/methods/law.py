"""FGSM-LAW: a Bernoulli start, one sign step, a Lipschitz regulariser and gated weight averaging."""

from fastcore_at.methods.random_starts import FgsmBr
from fastcore_at.methods.sources import IMAGENET_90

_MANY_CLASSES = {"reference": "start", "gate_threshold": 0.55, "gate_offset": 1.0}


class Law(FgsmBr):
    summary = "FGSM-LAW with its authors' released settings"
    guesses = (
        "Follows the released scripts where they differ from the paper. Which settings made the paper's "
        "tables is not known. Data without a preset takes CIFAR-10's, with Cutout an eighth of the side. "
        "No ImageNet settings were released: it takes CIFAR-10's too, on the usual schedule of 90 epochs."
    )
    recipe = {"cutout": 1 / 8, "milestones": (99 / 110, 104 / 110)}
    presets = {
        **IMAGENET_90,
        "cifar100": {
            **_MANY_CLASSES,
            "regularizer_weight": 42.0,
            "smoothing": 0.5,
            "ema_decay": 0.9998,
            "epochs": 100,
            "schedule": "cyclic",
            "peak_at": 0.2,
        },
        "tiny-imagenet": {
            **_MANY_CLASSES,
            "regularizer_weight": 38.0,
            "smoothing": 0.7,
            "cutout": 6 / 64,
            "pad": 0,
            "flip": False,
            "clip_norm": 10.0,
        },
    }

    # The released code hands probabilities to a cross-entropy that expects logits.
    attack_loss = "softmax-twice"
    regularizer = "lipschitz"
    smoothing = 0.3
    averaging = "auto-ema"
    gate_threshold = 0.82
    gate_inclusive = False


class LawPaper(FgsmBr):
    summary = "FGSM-LAW as the paper writes it (Eq. 7); a far stronger regulariser than law's"
    guesses = (
        "No released code computes this form. The ratio is per sample, on raw logits, with nothing detached; "
        "Cutout is 4; the gate counts at the start (gate_reference=clean follows Eq. 8)."
    )
    recipe = {"cutout": 1 / 8}
    presets = IMAGENET_90

    regularizer = "lipschitz-paper"
    reference = "start"
    averaging = "auto-ema"
