"""Adversarial training in Lightning: `make_loss` gives the loss, and Lightning does the rest.

python examples/with_lightning.py [EPOCHS]
"""

import sys

import lightning
import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import fastcore_at as fat
from fastcore_at.compat import torchattacks
from fastcore_at.models import build_model

EPS = 0.05


class Robust(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = build_model("resnet8", 10, 1)

    def on_fit_start(self) -> None:
        # By now the model is on its device.
        self.loss_fn = fat.make_loss(self.model, "fgsm-rs", eps=EPS)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.loss_fn(*batch)

    def validation_step(self, batch: list[Tensor]) -> None:
        x, y = batch
        attacked = torchattacks.PGD(self.model, EPS, EPS / 4)(x, y)
        self.log("pgd_accuracy", (self.model(attacked).argmax(1) == y).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.003)


lightning.seed_everything(0)
digits = load_digits()
x, y = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None], torch.tensor(digits.target)
training = DataLoader(TensorDataset(x[:1536], y[:1536]), 64, shuffle=True)
held_out = DataLoader(TensorDataset(x[1536:1792], y[1536:1792]), 256)

epochs = int(sys.argv[1]) if sys.argv[1:] else 10
trainer = lightning.Trainer(
    max_epochs=epochs, devices=1, logger=False, enable_checkpointing=False, num_sanity_val_steps=0
)
trainer.fit(Robust(), training, held_out)
print(f"PGD accuracy: {trainer.callback_metrics['pgd_accuracy']:.1%}")
