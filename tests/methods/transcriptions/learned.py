"""Methods whose start is shared between samples, or comes from a second network."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.methods.transcriptions.common import EPS, Definition, box, gradient, leaf, ls, project, sce

RHO = 10 / 255


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(6, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64, 1e-3), nn.ReLU())
        halves = [
            (nn.BatchNorm2d(64, affine=False), nn.PReLU(), nn.Conv2d(64, 64, 3, 1, 1)) for _ in range(2)
        ]
        self.block = nn.Sequential(*halves[0], *halves[1])
        self.last = nn.Sequential(nn.BatchNorm2d(64, affine=False), nn.Conv2d(64, 3, 3, 1, 1), nn.Tanh())

    def forward(self, x):
        a = self.first(x)
        return self.last(a + self.block(a))


class Sdi(Definition):
    period = 20

    def begin(self):
        self.helper = Generator().double()
        self.adam = torch.optim.Adam(self.helper.parameters(), 1e-3, weight_decay=5e-4)

    def attacked_loss(self, x, y, eta):
        point = leaf(x + eta)
        sign = gradient(F.cross_entropy(self.model(point), y), point).sign()
        return sce(self.model(x + project(eta + EPS * sign)), y, 0.5)

    def loss(self, x, y):
        clean = leaf(x)
        given = torch.cat((x, gradient(F.cross_entropy(self.model(clean), y), clean).sign()), 1)
        if self.branch("generator step", self.number % self.period == 0):
            self.adam.zero_grad()
            (-self.attacked_loss(x, y, EPS * self.helper.train()(given))).backward()
            self.adam.step()
        return self.attacked_loss(x, y, EPS * self.helper.eval()(given).detach())


class Uap(Definition):
    decay, ramps = 0.9995, False
    slots = 1

    def begin(self):
        self.u = RHO * self.noise.signs((self.slots, *self.shape))
        self.m = torch.zeros_like(self.u)

    def choose(self, x, y):
        """Each sample's slot, and the noise that is added to its pattern."""
        return torch.zeros_like(y), 0

    def loss(self, x, y):
        slot, nu = self.choose(x, y)
        eta = leaf(box(project(nu + self.u[slot]), x))
        z_start = self.model(x + eta)
        g = gradient(ls(z_start, y), eta)
        z = self.model(x + box(project(eta + EPS * g.sign()), x).detach())
        for j in range(self.slots):
            if not self.branch("absent slot", j not in slot):
                self.m[j] = 0.3 * self.m[j] + (g / g.abs().sum())[slot == j].mean(0)
                self.u[j] = (self.u[j] + RHO * self.m[j].sign()).clamp(-RHO, RHO)
        return ls(z, y) + 10 * F.mse_loss(z, z_start)

    def state(self):
        return {"patterns": self.u, "momentum": self.m}


class Cuap(Uap):
    def begin(self):
        self.slots = self.classes
        super().begin()

    def choose(self, x, y):
        return y, 0


class Fuap(Uap):
    slots = 50

    def begin(self):
        super().begin()
        layers = nn.Linear(self.model.linear.in_features, self.slots), nn.ReLU()
        self.helper = nn.Sequential(*layers, nn.Linear(self.slots, self.classes)).double()
        self.adam = torch.optim.Adam(self.helper.parameters(), 1e-3)

    def choose(self, x, y):
        nu = box(EPS * self.noise.uniform(x.shape), x)
        with torch.no_grad():
            _, h = self.forward(x + nu)
        slot = self.helper[0](h).argmax(1)
        self.adam.zero_grad()
        ls(self.helper(h), y).backward()
        self.adam.step()
        return slot, nu


class Liet(Definition):
    decay, ramps = 0.9995, False
    eps, a, weight, period = EPS, 0.6, 100, 20

    def rce(self, z, y):
        target = self.noise.unit(z.shape).clone()
        for row, label in zip(target, y, strict=True):
            row[label] = 0
            row *= self.a / row.sum()
            row[label] = 1 - self.a
        return F.cross_entropy(z, target)

    def loss(self, x, y):
        if self.branch("refresh", self.number % self.period == 0):
            grey = leaf(x.new_full((self.classes, *self.shape), 0.5))
            with self.evaluating():
                self.t = (
                    self.eps * gradient(self.rce(self.model(grey), torch.arange(self.classes)), grey).sign()
                )
        wide = self.eps > 8 / 255
        w = 0.1 + 0.4 * self.noise.unit(())
        sigma = 1 if self.branch("plus", self.noise.unit(()) > 0.5) else -1
        replaced = self.noise.unit(x.shape) < w
        v = torch.where(replaced, (2 if wide else 1) * self.eps * self.noise.uniform(x.shape), self.t[y])
        eta = leaf(box(sigma * v, x))
        z_start = self.model(x + eta)
        delta = eta.detach() + self.eps * gradient(self.rce(z_start, y), eta).sign()
        z = self.model(x + box(delta if wide else delta.clamp(-self.eps, self.eps), x))
        p, q = z_start.softmax(1), z.softmax(1)
        c = (p + q) / 2
        js = ((p * (p / c).log()).sum(1) + (q * (q / c).log()).sum(1)).mean() / 2
        # (e + 1) / 100, in a run of 100 epochs.
        return self.rce(z, y) + self.weight * (self.epoch + 1) / self.epochs * js

    def state(self):
        return {"patterns": self.t}
