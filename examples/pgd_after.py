"""pgd_before.py, on our attacks. Only the import differs.

python examples/pgd_after.py [EPOCHS]
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

from fastcore_at.compat import torchattacks

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32, device=device)[:, None]
labels = torch.tensor(digits.target, device=device)


def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
model = nn.Sequential(*block(1, 32, 1), *block(32, 64, 2), *head).to(device)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
attack = torchattacks.PGD(model, eps=0.05, alpha=0.02, steps=5)

for _ in range(int(sys.argv[1]) if sys.argv[1:] else 20):
    for batch in torch.randperm(1536).split(128):
        x, y = images[batch], labels[batch]
        loss = nn.functional.cross_entropy(model(attack(x, y)), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

x, y = images[1536:], labels[1536:]
model.eval()
print(f"PGD accuracy: {(model(attack(x, y)).argmax(1) == y).float().mean():.1%}")
