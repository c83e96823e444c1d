"""TRADES, MART, AWP, and the methods that vary the length of PGD."""

import copy
import functools

import torch
from torch.nn import functional as F

from tests.methods.transcriptions.common import EPS, Definition, gradient, leaf, per_sample, sce


def lengths(images):
    return per_sample(images.flatten(1).norm(dim=1))


def summed_ce(z, y):
    return F.cross_entropy(z, y, reduction="sum")


def kl(p, q):
    return (p * (p / q).log()).sum(1)


def adversarial_weights(model, loss_of, gamma):
    """AWP's v for each convolution and Linear, from a proxy that takes the running statistics' changes."""
    proxy = copy.deepcopy(model)
    proxy.zero_grad()
    loss_of(proxy).backward()
    return {
        f"{name}.weight": gamma * layer.weight.detach().norm() * g / (g.norm() + 1e-20)
        for name, layer in proxy.named_modules()
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear)
        for g in [layer.weight.grad]
    }


def perturbed_step(model, optimizer, loss_of, gamma):
    v = adversarial_weights(model, loss_of, gamma) if gamma else {}
    for name in v:
        model.get_parameter(name).data += v[name]
    optimizer.zero_grad()
    loss = loss_of(model)
    loss.backward()
    optimizer.step()
    for name in v:
        model.get_parameter(name).data -= v[name]
    return loss


class PgdAt(Definition):
    """Lengths are shares of eps, so that they carry over to L2."""

    eps, l2 = EPS, False
    steps, a, attack_in_train = 10, 2 / 8, True
    s, gamma, gamma_from = 1.0, 0.0, 0

    def direction(self, g):
        return g / lengths(g) if self.l2 else g.sign()

    def project(self, point, x, eps):
        if self.l2:
            return (x + (point - x) * (eps / lengths(point - x)).clamp(max=1)).clamp(0, 1)
        return torch.min(torch.max(point, x - eps), x + eps).clamp(0, 1)

    def gaussian(self, x, share):
        return share * self.eps * self.noise.normal(x.shape) / (x[0].numel() ** 0.5 if self.l2 else 1)

    def uniform_start(self, x):
        if not self.l2:
            return (x + self.eps * self.noise.uniform(x.shape)).clamp(0, 1)
        way = self.direction(self.noise.normal(x.shape))
        return (x + self.eps * per_sample(self.noise.unit((len(x),))) * way).clamp(0, 1)

    def start(self, x):
        return self.uniform_start(x)

    def attack_loss(self, x, y):
        """A function of the logits."""
        return functools.partial(summed_ce, y=y)

    def slope(self, model, loss, point):
        point = leaf(point)
        z = model(point)
        return gradient(loss(z), point), z.detach()

    def attack(self, x, y):
        loss, point = self.attack_loss(x, y), self.start(x)
        for _ in range(self.steps):
            g, _ = self.slope(self.model, loss, point)
            point = self.project(point + self.a * self.eps * self.direction(g), x, self.eps)
        return point

    def training_loss(self, model, point, x, y):
        return sce(model(point), y, self.s)

    def current_gamma(self):
        return self.gamma if self.branch("perturbation", self.epoch >= self.gamma_from) else 0

    def run(self, x, y):
        self.model.train(self.attack_in_train)
        point = self.attack(x, y)
        loss_of = functools.partial(self.training_loss, point=point, x=x, y=y)
        return perturbed_step(self.model.train(), self.optimizer, loss_of, self.current_gamma())


class Standard(PgdAt):
    def attack(self, x, y):
        return x


class Awp(PgdAt):
    gamma = 0.01


class FgsmRsAwp(Awp):
    steps, a = 1, 1.25


class Trades(PgdAt):
    a, sigma, weight, attack_in_train = 0.007 / 0.031, 0.001 / 0.031, 6, False

    def start(self, x):
        return x + self.gaussian(x, self.sigma)

    def attack_loss(self, x, y):
        p = self.model(x).softmax(1).detach()
        return lambda z: kl(p, z.softmax(1)).sum()

    def sample_losses(self, model, point, x, y):
        z = model(x)
        return F.cross_entropy(z, y, reduction="none") + self.weight * kl(
            z.softmax(1), model(point).softmax(1)
        )

    def training_loss(self, model, point, x, y):
        return self.sample_losses(model, point, x, y).mean()


class TradesAwp(Trades):
    a, sigma, gamma = 2 / 8, 0.001 / EPS, 0.005


class Mart(Trades):
    weight, attack_loss = 5, PgdAt.attack_loss

    def sample_losses(self, model, point, x, y):
        p, q, losses = model(x).softmax(1), model(point).softmax(1), []
        for p_i, q_i, label in zip(p, q, y, strict=True):
            m = max(q_i[c] for c in range(self.classes) if c != label)
            divergence = (p_i * (p_i.log() - (q_i + 1e-12).log())).sum()
            boosted = -q_i[label].log() - (1.0001 - m + 1e-12).log()
            losses.append(boosted + self.weight * (1.0000001 - p_i[label]) * divergence)
        return torch.stack(losses)


class Friendly(PgdAt):
    a, omega, attack_in_train = 0.007 / 0.031, 0.001 / 0.031, False
    tau, rises = 0, (50, 90)

    def attack(self, x, y):
        tau = self.tau + sum(self.epoch >= round(rise / 120 * self.epochs) for rise in self.rises)
        self.reached.add(f"tau {tau}")
        loss, point = self.attack_loss(x, y), self.start(x)
        counters, frozen = [tau] * len(x), set()
        for _ in range(self.steps):
            g, z = self.slope(self.model, loss, point)
            jitter = self.gaussian(x, self.omega) if self.omega else 0
            moved = self.project(point + self.a * self.eps * self.direction(g) + jitter, x, self.eps)
            for i in set(range(len(x))) - frozen:
                if z[i].argmax() != y[i]:
                    if self.branch("freeze", counters[i] == 0):
                        frozen.add(i)
                        continue
                    counters[i] -= 1
                point[i] = moved[i]
        self.branch("survivor", len(frozen) < len(x))
        return point


class Dart(PgdAt):
    attack_in_train = False

    def attack(self, x, y):
        threshold = max(0, 0.5 * (1 - self.epoch * 120 / self.epochs / 100))
        point, live = self.start(x), torch.arange(len(x))
        g, _ = self.slope(self.model, self.attack_loss(x, y), point)
        for number in range(self.steps):
            moved = point[live] + self.a * self.eps * self.direction(g)
            point[live] = self.project(moved, x[live], self.eps)
            g, _ = self.slope(self.model, self.attack_loss(x[live], y[live]), point[live])
            reach = self.eps * g.flatten(1).norm(2 if self.l2 else 1, dim=1)
            goes_on = reach - ((point - x)[live] * g).flatten(1).sum(1) > threshold
            if number < self.steps - 1:
                self.branch("some frozen", 0 < goes_on.sum() < len(live))
            live, g = live[goes_on], g[goes_on]
            if len(live) == 0:
                break
        return point


class Cat(PgdAt):
    """The source attacks each part in train mode. In eval mode, as here, the parts are independent."""

    lesson, top, attack_in_train = 0, 7, False

    def attack(self, x, y):
        start, shares, size = self.start(x), self.noise.unit((self.top,)), len(x) // (self.lesson + 1)
        parts = [x[: size if self.lesson else None]]
        for j in range(1, self.lesson + 1):
            part = slice(j * size, (j + 1) * size if j < self.lesson else None)
            point, a = start[part], 2 * self.eps / j * (1 + shares[j - 1] * (10 / j - 1))
            for _ in range(0 if self.branch("empty part", len(point) == 0) else j):
                g, _ = self.slope(self.model, self.attack_loss(x[part], y[part]), point)
                point = self.project(point + a * self.direction(g), x[part], self.eps)
            parts.append(point)
        return torch.cat(parts)

    def state(self):
        return {"lesson": torch.tensor(self.lesson)}
