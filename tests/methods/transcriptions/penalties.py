"""Methods that add a penalty to the loss."""

import statistics

import torch
from torch.nn import functional as F

from tests.methods.transcriptions.common import (
    EPS,
    Definition,
    box,
    gradient,
    leaf,
    per_sample,
    project,
    step,
)
from tests.methods.transcriptions.law import guided, nuclear


class GradAlign(Definition):
    weight, random_start, boxed, ramp_share = 0.2, False, False, 0

    def loss(self, x, y):
        eta = leaf(box(EPS * self.noise.uniform(x.shape), x) if self.random_start else torch.zeros_like(x))
        g1 = gradient(F.cross_entropy(self.model(x + eta), y), eta)
        alpha = (1.25 if self.random_start else 1) * EPS * self.ramp(self.ramp_share)
        delta = box(project(eta.detach() + alpha * g1.sign()), x)
        noise = EPS * self.noise.uniform(x.shape)
        noisy = leaf(x + (box(noise, x) if self.boxed else noise))
        (g2,) = torch.autograd.grad(F.cross_entropy(self.model(noisy), y), noisy, create_graph=True)
        cosines = [
            (a * b).sum() / a.norm() / b.norm() for a, b in zip(g1, g2, strict=True) if a.any() and b.any()
        ]
        return F.cross_entropy(self.model(x + delta), y) + self.weight * (1 - torch.stack(cosines).mean())


class Gat(Definition):
    penalty = staticmethod(guided)
    twice = False

    def weight(self):
        # After epoch 85 of 100.
        return 40 if self.branch("late", self.epoch > 0.85 * self.epochs) else 10

    def loss(self, x, y):
        z_clean = self.model(x)
        eta = leaf(box(4 / 255 * self.noise.signs(x.shape), x))
        with self.evaluating():
            z_start = self.model(x + eta)
            attack = F.cross_entropy(z_start, y)
            if self.branch("odd batch", self.number % 2):
                attack = attack + self.weight() * self.penalty(z_start, z_clean.detach())
            elif self.twice:
                attack = F.cross_entropy(z_start.softmax(1), y)
            delta = step(eta, EPS, attack, x)
        return F.cross_entropy(z_clean, y) + self.weight() * self.penalty(self.model(x + delta), z_clean)


class Nuat(Gat):
    penalty = staticmethod(nuclear)
    ramp = 0.9

    def weight(self):
        # Level from epoch 90 of 100.
        top = self.ramp * self.epochs
        self.branch("late", self.epoch > top)
        return 4.5 * min(self.epoch, top) / top


class Elle(Definition):
    weight, noisy = 1000, False

    def loss(self, x, y):
        eta = leaf(2 * EPS * self.noise.uniform(x.shape) if self.noisy else torch.zeros_like(x))
        delta = eta.detach() + EPS * gradient(F.cross_entropy(self.model(x + eta), y), eta).sign()
        a, b = x + EPS * self.noise.uniform(x.shape), x + EPS * self.noise.uniform(x.shape)
        w = self.noise.unit((len(x),))
        c = per_sample(1 - w) * a + per_sample(w) * b
        losses = F.cross_entropy(self.model(torch.cat((a, b, c))), y.repeat(3), reduction="none")
        at_a, at_b, at_c = losses.chunk(3)
        self.error = ((at_c - (1 - w) * at_a - w * at_b) ** 2).mean()
        return F.cross_entropy(self.model(x + delta), y) + self.weight * self.error


class ElleA(Elle):
    weight = 0

    def begin(self):
        self.errors = []

    def run(self, x, y):
        loss, error, earlier = super().run(x, y), self.error.item(), self.errors
        spike = len(earlier) > 2 and error > statistics.mean(earlier) + 2 * statistics.pstdev(earlier)
        self.branch("decay", self.weight and not spike)
        self.weight = 4000 if self.branch("spike", spike) else 0.99 * self.weight
        earlier.append(error)
        return loss

    def state(self):
        return {"weight": torch.tensor(self.weight, dtype=torch.float64)}


class Aaer(Definition):
    on_n_fgsm, lambda2, lambda3, cap = False, 2.5, 1.5, torch.inf

    def loss(self, x, y):
        eta = leaf(box((2 if self.on_n_fgsm else 1) * EPS * self.noise.uniform(x.shape), x))
        z_start = self.model(x + eta)
        sign = gradient(F.cross_entropy(z_start, y), eta).sign()
        delta = box(eta + EPS * sign if self.on_n_fgsm else project(eta + 1.25 * EPS * sign), x).detach()
        z, z_start = self.model(x + delta), z_start.detach()
        before = F.cross_entropy(z_start, y, reduction="none")
        after = F.cross_entropy(z, y, reduction="none").detach()
        abnormal, v = before > after, ((z - z_start) ** 2).sum(1)
        if not self.branch("abnormal", abnormal.any() and not abnormal.all()):
            return F.cross_entropy(z, y)
        gap = v[abnormal].mean() - v[~abnormal].mean().detach()
        inner = self.lambda2 * (before - after)[abnormal].mean()
        if self.branch("excess", gap > 0):
            inner = inner + self.lambda3 * gap.clamp(max=self.cap)
        return F.cross_entropy(z, y) + int(abnormal.sum()) / len(x) * inner
