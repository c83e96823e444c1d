"""LAW, and the parts that its paper adds to FGSM-BR."""

import math

import torch
from torch.nn import functional as F

from tests.methods.transcriptions.common import EPS, Definition, box, correct, leaf, sce, step
from tests.methods.transcriptions.multi_step import perturbed_step


def guided(z, z_ref):
    return ((z.softmax(1) - z_ref.softmax(1)) ** 2).sum(1).mean()


def nuclear(z, z_ref):
    return torch.linalg.svdvals(z - z_ref).sum() / len(z)


def released_lipschitz(z, h, point, z_ref, h_ref, x_ref):
    moved = F.mse_loss(z.softmax(1), z_ref.softmax(1)) + F.mse_loss(h.softmax(1), h_ref.softmax(1))
    return moved / (F.mse_loss(point, x_ref) + 0.125)


def literal_lipschitz(z, h, point, z_ref, h_ref, x_ref):
    distance = ((point - x_ref) ** 2).sum((1, 2, 3)).clamp_min(1e-12)
    return ((((z - z_ref) ** 2).sum(1) + ((h - h_ref) ** 2).sum(1)) / distance).mean()


class Law(Definition):
    decay = 0.999
    weight, s, clean_reference = 12, 0.7, True

    def is_open(self, adversarial, reference):
        return adversarial < 0.82 * reference

    def loss(self, x, y):
        eta = leaf(box(EPS / 2 * self.noise.signs(x.shape), x))
        z_ref, h_ref = self.forward(x + eta)
        delta = step(eta, EPS, F.cross_entropy(z_ref.softmax(1), y), x)
        x_ref = x + eta.detach()
        if self.clean_reference:
            x_ref, (z_ref, h_ref) = x, self.forward(x)
        z, h = self.forward(x + delta)
        self.gate = self.is_open(correct(z, y), correct(z_ref, y))
        return sce(z, y, self.s) + self.weight * released_lipschitz(z, h, x + delta, z_ref, h_ref, x_ref)


class LawCifar100(Law):
    decay = 0.9998
    weight, s, clean_reference = 42, 0.5, False

    def is_open(self, adversarial, reference):
        return adversarial < 0.55 * (reference + 1)


class LawAwp(Law):
    """The gate is read at the perturbed weights, and the average is taken without them."""

    def run(self, x, y):
        eta = leaf(box(EPS / 2 * self.noise.signs(x.shape), x))
        point = x + step(eta, EPS, F.cross_entropy(self.model(x + eta).softmax(1), y), x)

        def loss_of(model):
            (z_ref, h_ref), (z, h) = self.forward(x, model), self.forward(point, model)
            self.gate = self.is_open(correct(z, y), correct(z_ref, y))
            return sce(z, y, self.s) + self.weight * released_lipschitz(z, h, point, z_ref, h_ref, x)

        loss = perturbed_step(self.model, self.optimizer, loss_of, 0.01)
        if self.branch("gate", self.gate):
            self.average.update(self.model)
        return loss


class LawPaper(Definition):
    decay = 0.999
    clean_gate = False

    def loss(self, x, y):
        eta = leaf(box(EPS / 2 * self.noise.signs(x.shape), x))
        z_ref, h_ref = self.forward(x + eta)
        delta = step(eta, EPS, F.cross_entropy(z_ref, y), x)
        before = correct(self.model(x) if self.clean_gate else z_ref, y)
        z, h = self.forward(x + delta)
        self.gate = correct(z, y) <= 0.75 * before
        return F.cross_entropy(z, y) + 14 * literal_lipschitz(z, h, x + delta, z_ref, h_ref, x + eta.detach())


class Regularized(Definition):
    """FGSM-BR plus a penalty. Min compares with the start; min-max with the clean image."""

    penalty, weight, min_max = "guided", 1.0, False

    def measure(self, z, h, point, z_ref, h_ref, x_ref):
        if self.penalty in ("guided", "nuclear"):
            return (guided if self.penalty == "guided" else nuclear)(z, z_ref)
        form = released_lipschitz if self.penalty == "released" else literal_lipschitz
        return form(z, h, point, z_ref, h_ref, x_ref)

    def loss(self, x, y):
        eta = leaf(box(EPS / 2 * self.noise.signs(x.shape), x))
        if self.min_max:
            reference = *self.forward(x), x
        z_start, h_start = self.forward(x + eta)
        attack = F.cross_entropy(z_start, y)
        if self.min_max:
            attack = attack + self.weight * self.measure(z_start, h_start, x + eta, *reference)
        else:
            reference = z_start, h_start, x + eta.detach()
        delta = step(eta, EPS, attack, x)
        z, h = self.forward(x + delta)
        return F.cross_entropy(z, y) + self.weight * self.measure(z, h, x + delta, *reference)


class Mixup(Definition):
    def mix(self, x, partner, w, place):
        return w * x + (1 - w) * partner, w

    def loss(self, x, y):
        w, place, p = self.noise.unit(()).item(), self.noise.unit((2,)), self.noise.unit((len(x),)).argsort()
        x, w = self.mix(x, x[p], w, place)

        def mixed(z):
            return w * F.cross_entropy(z, y) + (1 - w) * F.cross_entropy(z, y[p])

        eta = leaf(box(EPS / 2 * self.noise.signs(x.shape), x))
        return mixed(self.model(x + step(eta, EPS, mixed(self.model(x + eta)), x)))


class CutMix(Mixup):
    def mix(self, x, partner, w, place):
        spans = []
        for side, along in zip(x.shape[2:], place, strict=True):
            centre, half = int(along * side), int(side * math.sqrt(1 - w)) // 2
            self.branch("border", not half <= centre <= side - half)
            spans.append(slice(max(centre - half, 0), min(centre + half, side)))
        x, kept = x.clone(), torch.ones_like(x[0, 0])
        x[:, :, spans[0], spans[1]] = partner[:, :, spans[0], spans[1]]
        kept[spans[0], spans[1]] = 0
        return x, kept.mean()
