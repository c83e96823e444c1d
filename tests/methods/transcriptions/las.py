"""LAS with a masked attack loop, and a real copy of the target for its look-ahead."""

import copy
import functools

import torch
from torch.nn import functional as F

from tests.methods.transcriptions.common import EPS, per_sample, sce
from tests.methods.transcriptions.multi_step import PgdAt, Trades, perturbed_step, summed_ce
from tests.support.tiny import tiny_resnet


def margin(z, y):
    return sum(max(row[c] for c in range(len(row)) if c != k) - row[k] for row, k in zip(z, y, strict=True))


class LasAt(PgdAt):
    """At the released code's settings for CIFAR-10."""

    attack_in_train, s, ahead_s = False, 0.7, 0.7
    ranges = ((3, 15), (3, 14), (1, 5))
    """Eps, steps, step size and perhaps TRADES's weight."""
    k, alpha, beta, cap, accuracies = 20, 4, 2, 10, True
    theta_lr, theta_momentum, follows = 1e-4, 0, False
    ahead_loss, ahead_steps = "ce", 10
    restarts, freezes, ahead_in_train = 2, True, True
    clips, centered = False, False

    def begin(self):
        self.values = [torch.arange(low, high + 1).double() for low, high in self.ranges]
        self.helper = tiny_resnet(sum(map(len, self.values))).double()
        decay = 5e-4 if self.theta_momentum else 0
        self.sgd = torch.optim.SGD(self.helper.parameters(), 0, self.theta_momentum, weight_decay=decay)
        self.rates, self.outlooks, self.rewards = [], [], []
        self.chosen = self.entropy = 0

    def policy(self, x):
        return self.helper(x)

    def draw(self, logits):
        """Each head's values, and each sample's log-probability."""
        sizes = [len(values) for values in self.values]
        gumbel = -(-self.noise.unit(logits.shape).log()).log()
        actions, pi = [], 1
        for values, head, noise in zip(
            self.values, logits.split(sizes, 1), gumbel.split(sizes, 1), strict=True
        ):
            chosen = (head + noise).argmax(1)
            actions.append(values[chosen])
            pi = pi * head.softmax(1)[range(len(head)), chosen]
        return actions, pi.log()

    def masked_attack(self, x, y, actions):
        eps, steps, a = (per_sample(values) for values in actions[:3])
        if len(actions) > 3:
            self.weight = actions[3]
        with self.evaluating():
            loss, point = self.attack_loss(x, y), self.start(x)
            for j in range(1, int(steps.max()) + 1):
                g, _ = self.slope(self.model, loss, point)
                moved = point + (j <= steps) * a * self.eps / 8 * self.direction(g)
                point = self.project(moved, x, eps * self.eps / 8)
        return point

    def attack(self, x, y):
        if self.branch("strategy step", self.batches % self.k == 0):
            self.strategy_step(x, y)
        self.helper.eval()
        logits = self.policy(x).detach()
        actions, _ = self.draw(logits)
        self.log(logits, actions)
        point = self.masked_attack(x, y, actions)
        return self.project(point, x, self.eps) if self.clips else point

    def log(self, logits, actions):
        pairs = zip(actions, self.values, strict=True)
        self.chosen += torch.cat([(drawn[:, None] == values).sum(0) for drawn, values in pairs]).double()
        odds = torch.cat([head.softmax(1) for head in logits.split(list(map(len, self.values)), 1)], 1)
        self.entropy -= (odds * odds.log()).sum(0)

    def strategy_step(self, x, y):
        self.helper.train()
        actions, log_pi = self.draw(self.policy(x))
        point = self.masked_attack(x, y, actions)
        with torch.no_grad():
            strengths = self.strengths(point, x, y)
        outlook = self.outlook(point, x, y)
        self.branch("cap", strengths.mean() > self.cap)
        reward = strengths.mean().clamp(max=self.cap) + outlook
        self.rewards.append(float(reward))
        if self.centered:
            own = strengths.clamp(max=self.cap)
            reward = own - own.mean() + (outlook - self.running_mean() if self.outlooks else 0)
        self.outlooks.append(outlook)
        self.rates.append(self.optimizer.param_groups[0]["lr"])
        share = self.rates[-1] / max(self.rates) if self.follows else 1
        self.sgd.param_groups[0]["lr"] = self.theta_lr * share
        self.sgd.zero_grad()
        (-(reward * log_pi).mean()).backward()
        self.branch("clip", torch.nn.utils.clip_grad_norm_(self.helper.parameters(), 1) > 1)
        self.sgd.step()

    def running_mean(self):
        """Plain over the first ten, and exponential afterwards."""
        first, later = self.outlooks[:10], self.outlooks[10:]
        return functools.reduce(lambda mean, new: 0.9 * mean + 0.1 * new, later, sum(first) / len(first))

    def strengths(self, point, x, y):
        with self.evaluating():
            return F.cross_entropy(self.model(point), y, reduction="none")

    def ahead_training_loss(self, model, point, x, y):
        return sce(model(point), y, self.ahead_s)

    def look_ahead(self, point, x, y):
        ahead, (group,) = copy.deepcopy(self.model), self.optimizer.param_groups
        sgd = torch.optim.SGD(ahead.parameters(), group["lr"], weight_decay=group["weight_decay"])
        loss_of = functools.partial(self.ahead_training_loss, point=point, x=x, y=y)
        perturbed_step(ahead.train(), sgd, loss_of, self.current_gamma())
        return ahead

    def score(self, model, images, y):
        z = model.eval()(images).detach()
        return (z.argmax(1) == y).double().mean() if self.accuracies else -F.cross_entropy(z, y)

    def fixed_attack(self, ahead, x, y):
        ahead.train(self.ahead_in_train)
        loss = functools.partial({"ce": summed_ce, "cw": margin}[self.ahead_loss], y=y)
        best, highest = x.clone(), x.new_zeros(len(x))
        for _ in range(self.restarts):
            point = self.uniform_start(x)
            for _ in range(self.ahead_steps):
                g, z = self.slope(ahead, loss, point)
                moved = self.project(point + self.eps / 4 * self.direction(g), x, self.eps)
                moves = z.argmax(1) == y if self.freezes else slice(None)
                point[moves] = moved[moves]
            if self.restarts == 1:
                return point
            losses = F.cross_entropy(ahead(point), y, reduction="none").detach()
            best[losses >= highest] = point[losses >= highest]
            highest = torch.max(highest, losses)
        return best

    def outlook(self, point, x, y):
        ahead = self.look_ahead(point, x, y)
        robust = self.score(ahead, self.fixed_attack(ahead, x, y), y)
        return self.alpha * robust + self.beta * self.score(ahead, x, y)

    def state(self):
        velocities = {
            f"strategy.sgd.velocity.{name}": self.sgd.state[weight]["momentum_buffer"]
            for name, weight in self.helper.named_parameters()
            if self.theta_momentum
        }
        state = {"chosen": self.chosen, "entropy": self.entropy, **velocities}
        if self.rewards:
            # The clip to length 1 hides the reward's size from the weights.
            state["rewards"] = torch.tensor([sum(self.rewards), len(self.rewards)], dtype=torch.float64)
        return state


class LasTrades(LasAt, Trades):
    ranges = ((5, 9), (7, 14), (2, 4), (5, 9))
    k, alpha, beta, cap, theta_momentum, follows = 1, 8, 4, 20, 0.9, True
    sigma, ahead_training_loss = 0.001 / EPS, Trades.training_loss

    def strengths(self, point, x, y):
        return self.sample_losses(copy.deepcopy(self.model).train(), point, x, y)


class LasAwp(LasAt):
    ranges = ((7, 15), (8, 16), (2, 5))
    k, alpha, beta, follows = 1, 1, 1, True
    s, gamma, clips = 1.0, 0.01, True


class Uniform(LasAt):
    def policy(self, x):
        return x.new_zeros(len(x), sum(map(len, self.values)))

    def strategy_step(self, x, y):
        pass


class AdvHp(LasAt):
    def outlook(self, point, x, y):
        return 0


class Ohl(LasAt):
    def strategy_step(self, x, y):
        half = (len(x) + 1) // 2
        self.held_out = x[half:], y[half:]
        super().strategy_step(x[:half], y[:half])

    def strengths(self, point, x, y):
        return x.new_zeros(len(x))

    def outlook(self, point, x, y):
        return self.score(self.look_ahead(point, x, y), *self.held_out)


PAPER = {
    "ranges": ((3, 15), (3, 15), (1, 6)),
    **{"k": 40, "alpha": 2, "beta": 4, "cap": torch.inf, "accuracies": False},
    **{"theta_lr": 1e-3, "theta_momentum": 0.9, "follows": True},
    **{"restarts": 1, "freezes": False, "ahead_in_train": False},
    **{"s": 1.0, "ahead_s": 1.0, "clips": False},
}
"""What the paper's settings replace, in any of the above."""
