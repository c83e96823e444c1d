"""Counts the launches, FLOPs and bytes of a GPU step, with no GPU. A count is not a timing.

The step runs on the meta device, from the start noise to the weight gradients: the gather and the optimiser
are left out. Every operator or kernel that would touch memory is one launch, and its bytes are its inputs
plus its outputs. "Stock" is the same method on the plain model under bf16 autocast, eagerly.
A method with occasional steps is counted at its usual one, and Free at all the replays of a batch. A sorted
attack is counted, on both sides, at the batch sizes that its expected step counts give.
"""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

from benchmarks.arguments import add_names, json_parser
from benchmarks.extent import BATCHES_PER_EPOCH, EPOCHS, STEADY_BATCH, steady_options
from benchmarks.report import Entry, Report
from benchmarks.stock.step import make_sgd
from benchmarks.tables import Table, count_cells
from benchmarks.targets import sorted_attack_target
from fastcore_at.attacks import Noise
from fastcore_at.engine.network import ModelNetwork
from fastcore_at.engine.update import Update
from fastcore_at.kernels import make_key
from fastcore_at.kernels.launch import Launch, recording, tensors_in
from fastcore_at.kernels.network import gemm
from fastcore_at.kernels.network.tuner import LIBRARY, preferring
from fastcore_at.kernels.rehearsal import Rehearsal
from fastcore_at.methods import METHODS, Batch, Clock, Las, Method, Task, create_method
from fastcore_at.methods.cat import Cat
from fastcore_at.models import build_model

aten = torch.ops.aten
_FREE = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
}
# Their first argument gives a shape, or is overwritten unread.
_FIRST_UNREAD = {
    aten.copy_,
    aten._foreach_copy_,
    aten.ones_like,
    aten.zeros_like,
    aten.full_like,
    aten.new_zeros,
}

Case = tuple[str, dict[str, Any], bool]
"""A method, its options, and whether its attacks run in FP8."""

VARIANTS: dict[str, Case] = {
    "pgd-eval": ("pgd", {"attack_mode": "eval"}, False),
    "pgd-eval-fp8": ("pgd", {"attack_mode": "eval"}, True),
}


@dataclass
class Count:
    launches: int = 0
    flops: int = 0
    bytes: int = 0


def _bytes(values: Iterable[Any]) -> int:
    """An expanded axis is read once."""
    return sum(
        tensor.itemsize
        * torch.Size(
            n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not n
        ).numel()
        for tensor in tensors_in(values)
    )


class Ledger(Rehearsal):
    def __init__(self) -> None:
        super().__init__()
        self.by_name: dict[str, Count] = defaultdict(Count)
        self.triton_launches: list[Launch] = []

    def total(self) -> Count:
        counts = self.by_name.values()
        return Count(
            sum(c.launches for c in counts), sum(c.flops for c in counts), sum(c.bytes for c in counts)
        )

    def stock(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result, packet = func(*args, **kwargs), func.overloadpacket
        read = args[1:] if packet in _FIRST_UNREAD else args
        if packet is aten.convolution_backward:
            # The data gradient does not read the input, nor the weight gradient the weights.
            read = [
                args[0],
                *(tensor for tensor, wanted in zip((args[2], args[1]), args[-1], strict=False) if wanted),
            ]
        written = _bytes([args[0] if result is None else result])
        if written and not (func.is_view or packet in _FREE):
            flops = flop_registry[packet](*args, **kwargs, out_val=result) if packet in flop_registry else 0
            self._add(f"aten.{packet.__name__}", flops, _bytes(read) + _bytes(kwargs.values()) + written)
        return result

    def add_launch(self, launch: Launch) -> None:
        flops = 0
        if launch.kernel in (gemm.forward_kernel, gemm.backward_kernel):
            named = dict(zip(launch.kernel.arg_names, launch.args, strict=False))
            flops = 2 * named["pixels"] * launch.grid[1] * next(tensors_in([named["weight"]])).numel()
        self.triton_launches.append(launch)
        self._add(launch.kernel.__name__.lstrip("_"), flops, _bytes(launch.args))

    def _add(self, name: str, flops: int, size: int) -> None:
        count = self.by_name[name]
        count.launches, count.flops, count.bytes = count.launches + 1, count.flops + flops, count.bytes + size


class _Autocast(TorchFunctionMode):
    """The casts that autocast would make, since it ignores the meta device."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.conv2d, nn.functional.linear, torch.prelu) and torch.is_autocast_enabled("cpu"):
            args = tree_map_only(Tensor, lambda tensor: tensor.to(self._dtype), args)
        return func(*args, **(kwargs or {}))


def rehearse(run: Callable[[], object], dtype: torch.dtype = torch.bfloat16) -> Ledger:
    """The ledger of `run`, which works on meta tensors."""
    with recording() as launches, _Autocast(dtype), Ledger() as ledger:
        run()
    for launch in launches:
        ledger.add_launch(launch)
    return ledger


def usual_program(method: Method) -> str:
    """The one that most batches of a steady epoch run. Of two that alternate, the odd batches'."""
    clocks = (Clock(STEADY_BATCH + batch, BATCHES_PER_EPOCH, EPOCHS) for batch in range(1, 101))
    return statistics.mode(map(method.program, clocks))


def steady_method(name: str, **options: Any) -> Method:
    return create_method(name, **steady_options(name) | options)


def _expected_live(method: Method, batch_size: int) -> list[int] | None:
    """How many samples take each step of a sorted attack. An untrained strategy is uniform."""
    if isinstance(method, Las):
        fewest, most = method.steps_range
        return [batch_size * (most - max(step, fewest - 1)) // (most - fewest + 1) for step in range(most)]
    if isinstance(method, Cat):
        lesson = method.first_lesson
        return [batch_size - batch_size // (lesson + 1) * step for step in range(1, lesson + 1)]
    return None


def _on_meta(
    method: Method,
    model_name: str,
    batch_size: int,
    size: int,
    classes: int = 10,
    dtype: torch.dtype = torch.bfloat16,
    fuse: bool = True,
    fp8: bool = False,
) -> tuple[nn.Module, ModelNetwork, Batch]:
    device = torch.device("meta")
    with device:
        model = build_model(model_name, classes).to(memory_format=torch.channels_last)
        x = torch.empty(batch_size, 3, size, size, memory_format=torch.channels_last)
        y = torch.empty(batch_size, dtype=torch.int64)
    update = Update(model, make_sgd(model), False, None, 0, perturbs=method.weight_perturbation > 0)
    network = ModelNetwork(model, dtype, fuse=fuse, fp8=fp8, update=update)
    network.loops.assumed = _expected_live(method, batch_size)
    noise = Noise(make_key(0, device=device))
    output = ModelNetwork(model, x.dtype, fuse=False).constant(x, mode="eval")
    features = output.features.shape[1] if output.has_features else None
    task = Task(tuple(x.shape[1:]), classes, batch_size, noise, x.dtype, features, samples=batch_size)
    clock = Clock(y.new_empty(()), BATCHES_PER_EPOCH, EPOCHS)
    state, program = method.create_state(task), usual_program(method)
    return model, network, Batch(x, y, noise, y, state, program, clock, classes=classes)


def count_step(
    method: Method,
    model_name: str = "resnet18",
    batch_size: int = 128,
    size: int = 32,
    *,
    classes: int = 10,
    dtype: torch.dtype = torch.bfloat16,
    fuse: bool = True,
    fp8: bool = False,
) -> Ledger:
    model, network, batch = _on_meta(method, model_name, batch_size, size, classes, dtype, fuse, fp8)

    def step() -> None:
        for _ in range(method.updates_per_batch()):
            with network.step():
                outcome = method.loss(network, batch)
                images = (outcome.input_gradient or ())[:1]
                gradients = torch.autograd.grad(outcome.loss, [*model.parameters(), *images])
            if outcome.input_gradient:
                with torch.no_grad():
                    outcome.input_gradient[1](gradients[-1])

    return rehearse(step, dtype)


def sorted_attack_excess(
    model_name: str = "resnet18", batch_size: int = 128, size: int = 32, batches: int = 4
) -> float:
    """The FLOPs of LAS's attacks on random step counts, over those of as many steps as their mean."""
    method, generator = create_method("las-uniform"), torch.Generator().manual_seed(0)
    assert isinstance(method, Las)
    _, network, batch = _on_meta(method, model_name, batch_size, size)
    fewest, most = method.steps_range
    steps = torch.randint(fewest, most + 1, (batches, batch_size), generator=generator)

    def attacks() -> None:
        for counts in steps:
            network.loops.assumed = [int((counts > step).sum()) for step in range(most)]
            with network.step():
                method.attack(network, batch)

    one_step = rehearse(lambda: network.gradient(lambda out: out.logits.sum(), batch.x, mode="eval"))
    return rehearse(attacks).total().flops / (one_step.total().flops * int(steps.sum()) / batch_size)


def _summary(count: Count) -> dict[str, float]:
    return {
        "launches": count.launches,
        "tflop": round(count.flops / 1e12, 3),
        "gb": round(count.bytes / 1e9, 3),
    }


def main(argv: list[str]) -> Entry:
    cases: dict[str, Case] = {name: (name, {}, False) for name in METHODS}
    cases |= VARIANTS
    parser = json_parser("ledger", __doc__)
    add_names(parser, "--methods", cases)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--size", type=int, default=32, help="the images' height and width")
    parser.add_argument("--cudnn", action="store_true", help="count as if cuDNN won every convolution")
    parser.add_argument("--kernels", action="store_true", help="also print each kernel's share")
    options = parser.parse_args(argv)
    setting = (options.model, options.batch_size, options.size)
    results: dict[str, Any] = {}
    for name in options.methods:
        method_name, method_options, fp8 = cases[name]
        method = steady_method(method_name, **method_options)
        with preferring(LIBRARY) if options.cudnn else contextlib.nullcontext():
            ours, stock = count_step(method, *setting, fp8=fp8), count_step(method, *setting, fuse=False)
        kernels = {
            key: _summary(c) for key, c in sorted(ours.by_name.items(), key=lambda item: -item[1].bytes)
        }
        results[name] = {"ours": _summary(ours.total()), "stock": _summary(stock.total()), "kernels": kernels}
        if options.kernels:
            rows = [[key, *count_cells(count)] for key, count in kernels.items()]
            print(Table(name, ["", "Launches", "TFLOP", "GB"], rows).plain(), end="\n\n")
    convolutions = "cudnn" if options.cudnn else "triton"
    targets = [sorted_attack_target(sorted_attack_excess(*setting))] if "las-at" in results else []
    found = {"name": "ledger", "convolutions": convolutions, "methods": results, "targets": targets}
    report = Report("ledger", argv, torch.device("cpu"), options.json)
    report.add(dict(zip(("model", "batch_size", "size"), setting, strict=True)) | found)
    return report.finish()
