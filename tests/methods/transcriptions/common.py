"""The notation that the definitions share, and the training loop around them."""

import contextlib
import copy

import torch
from torch.nn import functional as F

EPS = 8 / 255


def box(delta, x):
    return torch.max(torch.min(delta, 1 - x), -x)


def project(delta):
    return delta.clamp(-EPS, EPS)


def leaf(tensor):
    return tensor.detach().clone().requires_grad_()


def gradient(loss, point):
    return torch.autograd.grad(loss, point, retain_graph=True)[0]


def step(eta, alpha, loss, x):
    return box(project(eta + alpha * gradient(loss, eta).sign()), x).detach()


def sce(logits, y, s):
    """Cross-entropy with `s` on the true class."""
    classes = logits.shape[1]
    return F.cross_entropy(logits, y, label_smoothing=(1 - s) * classes / (classes - 1))


def ls(logits, y):
    return F.cross_entropy(logits, y, label_smoothing=0.4)


def ls2(logits, y):
    return sce(logits, y, 0.36 + 0.4 / logits.shape[1])


def correct(logits, y):
    return int((logits.argmax(1) == y).sum())


def per_sample(values):
    return values.view(-1, 1, 1, 1)


class Average:
    """Starts at the initial weights. The FastAT benchmark starts one step later, as `guesses` says."""

    def __init__(self, model, cap, ramps):
        self.state, self.updates, self.ramps, self.cap = copy.deepcopy(model.state_dict()), 0, ramps, cap

    def update(self, model):
        decay = min(self.cap, (self.updates + 1) / (self.updates + 10)) if self.ramps else self.cap
        for key, value in model.state_dict().items():
            if value.is_floating_point():
                self.state[key] = decay * self.state[key] + (1 - decay) * value
        self.updates += 1


class Definition:
    """Keywords replace the class's constants. `noise` hands out unit draws; `reached` collects branches."""

    # Of the average, for a method that keeps one.
    decay, ramps = None, True

    def __init__(self, model, optimizer, noise, shape, samples, epochs, batches_per_epoch, **constants):
        assert all(hasattr(self, name) for name in constants)
        vars(self).update(constants)
        self.model, self.optimizer, self.noise = model, optimizer, noise
        self.shape, self.classes = shape, model.linear.out_features
        self.samples, self.epochs, self.batches_per_epoch = samples, epochs, batches_per_epoch
        self.average = Average(model, self.decay, self.ramps) if self.decay else None
        self.batches, self.gate, self.reached = 0, True, set()
        self.begin()

    def begin(self):
        """Create the state."""

    def begin_epoch(self):
        """Runs before an epoch's first batch."""

    def state(self):
        return {}

    def train(self, x, y, index):
        self.epoch, self.number = divmod(self.batches, self.batches_per_epoch)
        self.index = index
        if self.number == 0:
            self.begin_epoch()
        loss = self.run(x, y)
        self.batches += 1
        return loss.item()

    def run(self, x, y):
        return self.descend(self.loss(x, y))

    def descend(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if self.average and self.branch("gate", self.gate):
            self.average.update(self.model)
        return loss

    def ramp(self, share):
        """From 0 to 1 over this share of the run."""
        length = share * self.epochs * self.batches_per_epoch
        return self.batches / length if share and self.branch("rising", self.batches < length) else 1

    def branch(self, name, taken):
        self.reached.add(name if taken else f"no {name}")
        return taken

    def forward(self, x, model=None):
        """Logits and pooled features."""
        model, seen = model or self.model, []
        with model.linear.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            return model(x), seen[0]

    @contextlib.contextmanager
    def evaluating(self):
        self.model.eval()
        yield
        self.model.train()
