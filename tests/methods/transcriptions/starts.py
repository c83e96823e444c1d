"""Methods that differ in where the attack starts and how far it goes."""

import torch
from torch.nn import functional as F

from tests.methods.transcriptions.common import (
    EPS,
    Definition,
    box,
    correct,
    gradient,
    leaf,
    ls,
    per_sample,
    project,
    sce,
    step,
)


class Fgsm(Definition):
    alpha, s, threshold = EPS, 1.0, None

    def start(self, x):
        return torch.zeros_like(x)

    def loss(self, x, y):
        eta = leaf(box(self.start(x), x))
        z_start = self.model(x + eta)
        z = self.model(x + step(eta, self.alpha, F.cross_entropy(z_start, y), x))
        if self.threshold:
            self.gate = correct(z, y) <= self.threshold * correct(z_start, y)
        return sce(z, y, self.s)


class FgsmNr(Fgsm):
    alpha = EPS / 2

    def start(self, x):
        return EPS / 2 * self.noise.normal(x.shape)


class FgsmRs(Fgsm):
    alpha = 1.25 * EPS

    def start(self, x):
        return EPS * self.noise.uniform(x.shape)


class FgsmBr(Fgsm):
    def start(self, x):
        return EPS / 2 * self.noise.signs(x.shape)


class NFgsm(Definition):
    ramp_share = 0

    def loss(self, x, y):
        eps = EPS * self.ramp(self.ramp_share)
        eta = leaf(box(2 * eps * self.noise.uniform(x.shape), x))
        g = gradient(F.cross_entropy(self.model(x + eta), y), eta)
        return F.cross_entropy(self.model(x + box(eta + eps * g.sign(), x).detach()), y)


class Pgd(Definition):
    train_mode = True

    def loss(self, x, y):
        delta = box(EPS * self.noise.uniform(x.shape), x)
        self.model.train(self.train_mode)
        for _ in range(10):
            delta = leaf(delta)
            delta = step(delta, 2 / 255, F.cross_entropy(self.model(x + delta), y), x)
        self.model.train()
        return F.cross_entropy(self.model(x + delta), y)


class ZeroGrad(Definition):
    decay, ramps = 0.9995, False
    q = 0.35

    def loss(self, x, y):
        eta = leaf(box(EPS * self.noise.uniform(x.shape), x))
        g = gradient(F.cross_entropy(self.model(x + eta), y), eta).clone()
        for row in g:
            row[row.abs() < torch.quantile(row.abs(), self.q)] = 0
        return ls(self.model(x + box(project(eta + 2 * EPS * g.sign()), x).detach()), y)


class Ckpt(Definition):
    c = 3

    def loss(self, x, y):
        eta = leaf(box(EPS * self.noise.uniform(x.shape), x))
        with self.evaluating():
            z_start = self.model(x + eta)
            delta = step(eta, 1.25 * EPS, F.cross_entropy(z_start, y), x)
            chosen = [
                0 if z_start[i].argmax() != y[i] else self.first_wrong(x[i], y[i], delta[i])
                for i in range(len(x))
            ]
        self.reached |= {f"checkpoint {j}" for j in chosen}
        return F.cross_entropy(self.model(x + per_sample(x.new_tensor(chosen)) / self.c * delta), y)

    def first_wrong(self, image, label, delta):
        for j in range(1, self.c):
            if self.model((image + j / self.c * delta)[None]).argmax() != label:
                return j
        return self.c


class Free(Definition):
    m, delta, resets = 8, None, False

    def run(self, x, y):
        if self.delta is None:
            self.delta = torch.zeros_like(x)
        for _ in range(self.m):
            delta = leaf(self.delta[: len(x)])
            loss = self.descend(F.cross_entropy(self.model(x + delta), y))
            self.delta[: len(x)] = box(project(delta.detach() + EPS * delta.grad.sign()), x)
        if self.resets:
            self.delta.zero_()
        return loss

    def state(self):
        return {"delta": self.delta}


class Slat(Definition):
    def loss(self, x, y):
        sites, seen, image = (self.model.conv1, self.model.layer1), [], leaf(x)
        hooks = [site.register_forward_hook(lambda _, __, out: seen.append(out)) for site in sites]
        g, *hidden = torch.autograd.grad(F.cross_entropy(self.model(image), y), [image, *seen])
        for hook in hooks:
            hook.remove()

        def perturb(site, _, a):
            low, high = a.amin((2, 3), keepdim=True), a.amax((2, 3), keepdim=True)
            moved = torch.max(torch.min(a + EPS * hidden[sites.index(site)].sign(), high), low)
            return a + (moved - a).detach()

        hooks = [site.register_forward_hook(perturb) for site in sites]
        z = self.model(x + box(0.9 * EPS * g.sign(), x))
        for hook in hooks:
            hook.remove()
        return F.cross_entropy(z, y)
