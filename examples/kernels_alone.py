"""The kernels without the engine: an attack of your own, eagerly, compiled and in a CUDA graph.

python examples/kernels_alone.py
"""

import torch
from torch import Tensor, nn

from fastcore_at.kernels import make_key, sign_step, uniform_init

EPS = 8 / 255
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 10)).to(device).requires_grad_(False)
x, y = torch.rand(64, 3, 32, 32, device=device), torch.randint(10, (64,), device=device)
key = make_key(seed=0, device=device)


def loss(images: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(images), y)


def attack() -> Tensor:
    point = uniform_init(x, EPS, key)
    for _ in range(3):
        point = sign_step(point, torch.func.grad(loss)(point), x, EPS / 2, EPS)
    return point


# The first call proves each kernel at this shape, so it must come before any capture.
print(f"loss: {loss(x):.2f} clean, {loss(attack()):.2f} attacked")

compiled = torch.compile(attack, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
print(f"compiled: {loss(compiled()):.2f}")

if device == "cuda":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = attack()
    key[1] += 1  # The key is on the device, so the replay draws new noise.
    graph.replay()
    print(f"replayed: {loss(found):.2f}")
