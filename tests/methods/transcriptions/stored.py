"""Methods whose attack starts from what earlier steps stored."""

import torch
from torch.nn import functional as F

from tests.methods.transcriptions.common import (
    EPS,
    Definition,
    box,
    gradient,
    leaf,
    ls,
    ls2,
    per_sample,
    project,
    sce,
    step,
)


class Atta(Definition):
    """Cuts its own batch: `places` gives each sample's top row, left column and flip."""

    alpha, period, pad, images, places = 0.015 / 0.031 * EPS, 10, 2, None, None

    def begin(self):
        self.canvas = F.pad(self.images, [self.pad] * 4, value=0.5)

    def begin_epoch(self):
        if self.branch("reset", self.epoch == 0 or (self.epoch + 1) % self.period == 0):
            noise = self.noise.normal(self.canvas.movedim(1, -1).shape).movedim(-1, 1)
            self.stored = self.canvas + 0.001 * self.noise.by_sample(noise, self.epoch)

    def window(self, canvases, i, top, left):
        return canvases[i, :, top : top + self.shape[1], left : left + self.shape[2]]

    def cut(self, canvases):
        cuts = []
        for i, (top, left, flipped) in zip(self.index, self.places, strict=True):
            window = self.window(canvases, i, top, left)
            cuts.append(window.flip(2) if self.branch("flip", flipped) else window)
        return torch.stack(cuts)

    def loss(self, _, y):
        x = self.cut(self.canvas)
        eta = leaf(self.cut(self.stored) - x)
        with self.evaluating():
            delta = step(eta, self.alpha, F.cross_entropy(self.model(x + eta), y), x)
        for i, (top, left, flipped), image in zip(self.index, self.places, x + delta, strict=True):
            self.window(self.stored, i, top, left).copy_(image.flip(2) if flipped else image)
        return F.cross_entropy(self.model(x + delta), y)

    def state(self):
        return {"delta": self.stored - self.canvas}


class Mep(Definition):
    period = 40

    def criterion(self, z, y):
        return sce(z, y, 0.6)

    def begin_epoch(self):
        if self.branch("reset", self.epoch % self.period == 0):
            self.eta = EPS * self.noise.by_sample(self.noise.signs((self.samples, *self.shape)), self.epoch)
            self.m = torch.zeros_like(self.eta)

    def rows(self):
        return self.index

    def attack(self, x, y):
        eta = leaf(self.eta[self.rows()])
        z_start = self.model(x + eta)
        g, eta = gradient(self.criterion(z_start, y), eta), eta.detach()
        delta = box(project(eta + EPS * g.sign()), x)
        self.remember(x, eta, g, delta)
        return eta, z_start, delta

    def remember(self, x, eta, g, delta):
        self.m[self.index] = 0.3 * self.m[self.index] + g / g.abs().sum()
        self.eta[self.index] = box(project(eta + EPS * self.m[self.index].sign()), x)

    def loss(self, x, y):
        _, z_start, delta = self.attack(x, y)
        z = self.model(x + delta)
        return self.criterion(z, y) + 10 * F.mse_loss(z, z_start)

    def state(self):
        return {"delta": self.eta, "momentum": self.m}


class Ep(Mep):
    def remember(self, x, eta, g, delta):
        self.eta[self.rows()] = delta

    def state(self):
        return {"delta": self.eta}


class Bp(Ep):
    def begin_epoch(self):
        if self.branch("reset", self.epoch % self.period == 0):
            self.eta = EPS * self.noise.signs((len(self.index), *self.shape))

    def rows(self):
        return slice(len(self.index))


class Pco(Ep):
    period = 10**9

    def loss(self, x, y):
        eta, z_start, delta = self.attack(x, y)
        z = self.model(x + delta)
        w = per_sample(1 - z_start.softmax(1)[range(len(y)), y])
        z_mixed = self.model(w * (x + eta) + (1 - w) * (x + 1.5 * delta))
        return sce(z_mixed, y, 0.6) + 10 * (F.mse_loss(z, z_start) - F.mse_loss(z, z_mixed)).abs()


class ConvergenceSmoothing(Definition):
    decay, ramps = 0.9995, False
    margin, total, count, mean = 0.03, 0.0, 0, 0.0

    def begin_epoch(self):
        super().begin_epoch()
        if self.count:
            self.mean, self.total, self.count = self.total / self.count, 0.0, 0

    def smoothing_term(self, reference):
        self.total += reference.item() * len(self.index)
        self.count += len(self.index)
        gap = reference.item() - self.mean
        # Epochs 2 to 98 of 100.
        if not self.branch("window", 2 <= self.epoch <= self.epochs - 2):
            return 0
        if not self.branch("gap", abs(gap) > self.margin):
            return 0
        return reference if self.branch("rise", gap > 0) else -reference


class RsCs(ConvergenceSmoothing):
    def loss(self, x, y):
        eta = leaf(box(EPS * self.noise.uniform(x.shape), x))
        z_start = self.model(x + eta)
        delta = box(eta + EPS * gradient(ls(z_start, y), eta).sign(), x).detach()
        return ls2(self.model(x + delta), y) + self.smoothing_term(ls2(z_start, y))

    def state(self):
        return {"mean": torch.tensor(self.mean, dtype=torch.float64)}


class MepCs(ConvergenceSmoothing, Mep):
    def criterion(self, z, y):
        return ls2(z, y)

    def loss(self, x, y):
        *_, delta = self.attack(x, y)
        return ls2(self.model(x + delta), y) + self.smoothing_term(ls2(self.model(x), y))
