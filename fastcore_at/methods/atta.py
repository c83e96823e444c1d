"""ATTA: each sample's attack goes on from where it ended in the previous epoch."""

import torch
from torch import Tensor

from fastcore_at.methods.attacked import Attack, Attacked
from fastcore_at.methods.batch import Batch, Clock
from fastcore_at.methods.network import Network
from fastcore_at.methods.sources import OWN_START
from fastcore_at.methods.state import State, Task
from fastcore_at.options import Count, NonNegative


class Atta(Attacked):
    summary = "Starts from the sample's last perturbation, moved with its crop and flip"
    paper = "Zheng et al., Efficient Adversarial Training with Transferable Adversarial Examples, 2020"
    guesses = (
        "The code divides its mean loss by the batch size again; this does not. Its step of 0.015 at eps "
        "0.031 scales with eps, as does the noise of a reset. Resets and rate drops count epochs from 1."
    )
    recipe = {
        "epochs": 38,
        "batch_size": 64,
        "milestones": (29 / 38, 35 / 38),
        "weight_decay": 2e-4,
        "fill": 0.5,
    }
    fixed = OWN_START

    step_scale = 0.015 / 0.031
    attack_mode = "eval"
    reset_every: Count = 10
    reset_scale: NonNegative = 0.001 / (8 / 255)

    def create_state(self, task: Task) -> State:
        """Each sample's perturbation on the padded canvas, as rows of pixels."""
        channels, height, width = task.shape
        pixels = (height + 2 * task.pad) * (width + 2 * task.pad)
        return {"canvas": task.for_each_sample(pixels, channels)}

    def program(self, clock: Clock[int]) -> str:
        return "reset" if clock.epoch == 0 or (clock.epoch + 1) % self.reset_every == 0 else "main"

    def start(self, network: Network, batch: Batch) -> Tensor:
        canvas, x = batch.state["canvas"], batch.x
        if batch.program == "reset":
            blank = canvas.new_zeros(len(x), *canvas.shape[1:])
            canvas.index_copy_(
                0, batch.samples, batch.noise.around(blank, "normal", self.reset_scale * self.eps, False)
            )
        window = canvas.flatten(0, 1).index_select(0, _window(batch))
        return x + window.view(len(x), *x.shape[2:], -1).movedim(-1, 1)

    def attack(self, network: Network, batch: Batch) -> Attack:
        attack = super().attack(network, batch)
        delta = (attack.point - batch.x).movedim(1, -1).flatten(0, 2)
        batch.state["canvas"].flatten(0, 1).index_copy_(0, _window(batch), delta)
        return attack


def _window(batch: Batch) -> Tensor:
    """For each pixel of the batch, its row among those of all canvases."""
    _, _, height, width = batch.x.shape
    own = (
        batch.crop.pixels(height, width)
        if batch.crop
        else torch.arange(height * width, device=batch.x.device)
    )
    return (batch.samples[:, None] * batch.state["canvas"].shape[1] + own).flatten()
