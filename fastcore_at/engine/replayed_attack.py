"""A method's attack as a graph of its own, for a loss whose backward pass belongs to the caller."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastcore_at.attacks import Noise
from fastcore_at.engine.network import ModelNetwork
from fastcore_at.engine.replays import Replays
from fastcore_at.engine.trials import Trials
from fastcore_at.methods import Attacked, Batch, Method, MultiStep, Output

Replay = Callable[[Batch], tuple[Any, Noise]]
"""Gives the attack's result, and the batch's noise as the attack left it."""


def has_separate_attack(method: Method) -> bool:
    """Whether its loss is `fit` after `attack`."""
    return type(method).loss in (Attacked.loss, MultiStep.loss)


def replay_attack(
    method: Any, network: ModelNetwork, batch: Batch, state: list[Tensor], replays: Replays[Replay]
) -> Replay | None:
    """For batches like this one. `state` is all that the attack may change.

    None if the loss goes back through the attack's passes, or the capture fails.
    """
    inputs = [tensor.clone() for tensor in _inputs(batch)]
    x, y, key, *index = inputs
    clock = dataclasses.replace(batch.clock, batches=key[1])
    fixed = dataclasses.replace(batch, x=x, y=y, index=next(iter(index), None), clock=clock)
    if batch.mixture is not None:
        fixed = dataclasses.replace(fixed, mixture=copy.deepcopy(batch.mixture))
        inputs += _tensors(fixed.mixture)
    noise = Noise(key)

    def attack() -> Any:
        nonlocal noise
        with network.step():
            return method.attack(network, dataclasses.replace(fixed, noise=(noise := Noise(key))))

    # Through .data, or autograd would take a proof for a change to what an earlier loss has saved.
    state = [tensor.data for tensor in state]
    result = Trials(state, x.device).undone(attack)
    if any(tensor.requires_grad for tensor in _tensors(result)):
        replays.give_up()
        return None
    result = copy.deepcopy(result)
    outputs = [tensor.zero_() for tensor in _tensors(result)]

    def action() -> None:
        torch._foreach_copy_(outputs, list(_tensors(attack())))

    if (run := replays.capture(action, [*outputs, *state], trains=False)) is None:
        return None

    def replay(batch: Batch) -> tuple[Any, Noise]:
        for held, given in zip(inputs, (*_inputs(batch), *_tensors(batch.mixture)), strict=True):
            held.copy_(given)
        run()
        # Copies, since the next replay may come before this loss's backward pass.
        following = copy.copy(noise)
        following.key = batch.noise.key
        return copy.deepcopy(result), following

    return replay


def _inputs(batch: Batch) -> list[Tensor]:
    return [batch.x, batch.y, batch.noise.key, *_tensors(batch.index)]


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Output) or dataclasses.is_dataclass(value):
        yield from _tensors(vars(value))
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)
