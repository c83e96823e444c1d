"""SLAT: one backward pass perturbs the input and some early activations."""

import functools

import torch
from torch import Tensor

from fastcore_at.methods.base import Method, Outcome
from fastcore_at.methods.batch import Batch
from fastcore_at.methods.network import Network
from fastcore_at.methods.sources import CYCLIC_30, STANDARDIZED
from fastcore_at.options import NonNegative


class Slat(Method):
    summary = "Sign steps on the input, the stem's output and the first stage's output"
    paper = "Park and Lee, Reliably Fast Adversarial Training via Latent Adversarial Perturbation, 2021"
    recipe = {**CYCLIC_30, "peak_at": 0.4}
    presets = STANDARDIZED
    fixed = ("norm",)

    step_scale = 0.9
    latent_scale: NonNegative = 1.0
    sites: tuple[str, ...] = ("conv1", "layer1|block1")
    """Modules whose outputs are perturbed. Of names joined by |, the first that the model has is used."""

    def loss(self, network: Network, batch: Batch) -> Outcome:
        x, seen = batch.x.detach().requires_grad_(), {}

        def note(site: str, activation: Tensor) -> Tensor:
            seen[site] = activation
            # A copy, since an in-place activation may follow.
            return activation.clone()

        clean = network.tapped(x, {site: functools.partial(note, site) for site in self.sites}, attack=True)
        at_input, *latent = network.gradients(batch.cross_entropy(clean.logits), [x, *seen.values()])
        taps = {
            site: functools.partial(self._perturb, slope) for site, slope in zip(seen, latent, strict=True)
        }
        point = self.step(x, at_input, x)

        def fit(batch: Batch) -> Outcome:
            logits = network.tapped(point, taps).logits
            return Outcome(self.cross_entropy(logits, batch), logits, clean.logits.detach())

        return self.minimize(network, batch, fit)

    def _perturb(self, slope: Tensor, activation: Tensor) -> Tensor:
        with torch.no_grad():
            moved = torch.add(activation, slope.sign(), alpha=self.latent_scale * self.eps)
            low, high = activation.amin((2, 3), keepdim=True), activation.amax((2, 3), keepdim=True)
            shift = moved.clamp_(low, high).sub_(activation)
        return activation + shift
