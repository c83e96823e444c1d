"""Each method as its definition reads, in perturbations and stock PyTorch. Nothing here calls the product."""

import copy

import torch
from torch.nn import functional as F

EPS = 8 / 255


def forward(model, x):
    """Logits and pooled features."""
    seen = []
    with model.linear.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        return model(x), seen[0]


def box(delta, x):
    return torch.max(torch.min(delta, 1 - x), -x)


def step(eta, alpha, loss, x):
    (gradient,) = torch.autograd.grad(loss, eta, retain_graph=True)
    return box((eta + alpha * gradient.sign()).clamp(-EPS, EPS), x).detach()


def smoothed_ce(logits, y, s):
    classes = logits.shape[1]
    return F.cross_entropy(logits, y, label_smoothing=(1 - s) * classes / (classes - 1))


def correct(logits, y):
    return int((logits.argmax(1) == y).sum())


def law(model, x, y, noise, weight=12, s=0.7, clean_reference=True, gate=lambda adv, ref: adv < 0.82 * ref):
    eta = box(EPS / 2 * noise, x).requires_grad_()
    z_start, h_start = forward(model, x + eta)
    delta = step(eta, EPS, F.cross_entropy(z_start.softmax(1), y), x)
    x_ref = x if clean_reference else x + eta.detach()
    z_ref, h_ref = forward(model, x) if clean_reference else (z_start, h_start)
    z, h = forward(model, x + delta)
    moved = F.mse_loss(z.softmax(1), z_ref.softmax(1)) + F.mse_loss(h.softmax(1), h_ref.softmax(1))
    loss = smoothed_ce(z, y, s) + weight * moved / (F.mse_loss(x + delta, x_ref) + 0.125)
    return loss, gate(correct(z, y), correct(z_ref, y))


def law_cifar100(model, x, y, noise):
    return law(model, x, y, noise, 42, 0.5, False, lambda adv, ref: adv < 0.55 * (ref + 1))


def law_paper(model, x, y, noise, clean_gate=False):
    eta = box(EPS / 2 * noise, x).requires_grad_()
    z_ref, h_ref = forward(model, x + eta)
    delta = step(eta, EPS, F.cross_entropy(z_ref, y), x)
    before = correct(model(x) if clean_gate else z_ref, y)
    z, h = forward(model, x + delta)
    distance = ((delta - eta.detach()) ** 2).sum((1, 2, 3)).clamp_min(1e-12)
    ratios = (((z - z_ref) ** 2).sum(1) + ((h - h_ref) ** 2).sum(1)) / distance
    return F.cross_entropy(z, y) + 14 * ratios.mean(), correct(z, y) <= 0.75 * before


def fgsm_rs(model, x, y, noise):
    eta = box(EPS * noise, x).requires_grad_()
    delta = step(eta, 1.25 * EPS, F.cross_entropy(model(x + eta), y), x)
    return F.cross_entropy(model(x + delta), y), True


def pgd(model, x, y, noise, train_mode=True):
    delta = box(EPS * noise, x)
    model.train(train_mode)
    for _ in range(10):
        delta.requires_grad_()
        delta = step(delta, 2 / 255, F.cross_entropy(model(x + delta), y), x)
    model.train()
    return F.cross_entropy(model(x + delta), y), True


class Average:
    def __init__(self, model, ramps=True, cap=0.999):
        self.state, self.updates, self.ramps, self.cap = copy.deepcopy(model.state_dict()), 0, ramps, cap

    def update(self, model):
        decay = min(self.cap, (self.updates + 1) / (self.updates + 10)) if self.ramps else self.cap
        for key, value in model.state_dict().items():
            if value.is_floating_point():
                self.state[key] = decay * self.state[key] + (1 - decay) * value
        self.updates += 1
