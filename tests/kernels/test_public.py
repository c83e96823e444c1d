"""The kernels as users call them: compiled, captured, and on whatever tensors they have."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastcore_at import kernels
from fastcore_at.engine.graphs import CudaGraphs
from fastcore_at.kernels.operator import NAMESPACE
from tests.support.tape import TapeGraphs, tensors_in


def _ratio(x, other, key):
    rows = x.flatten(1)[:, :6], other.flatten(1)[:, :6], x.flatten(2).mean(2), other.flatten(2).mean(2)
    return kernels.lipschitz_ratio(*rows, x.detach(), other.detach())


def _sgd(x, other, key):
    weights, velocity, average = (x.flatten().clone() for _ in range(3))
    rates, blend = x.new_full((3,), 0.1), x.new_full((), 0.5)
    kernels.sgd_average(weights, other.flatten().clone(), velocity, rates, average=average, blend=blend)
    return weights, velocity, average


def _gather(x, other, key):
    images, index = x.permute(0, 2, 3, 1).contiguous(), torch.arange(x.shape[0], device=x.device).flip(0)
    return kernels.gather_batch(images, index, key, pad=1, flip=True)


CALLS = {
    "sign_step": lambda x, other, key: kernels.sign_step(other, other - 0.5, x, 0.01, 0.03),
    "l2_step": lambda x, other, key: kernels.l2_step(other, other - 0.5, x, 0.1, x[:, 0, 0, 0]),
    "project": lambda x, other, key: kernels.project(other, x, 0.5, "l2"),
    "plane_step": lambda x, other, key: kernels.plane_step(x, other - 0.5, x[:, 0, 0, 0]),
    "bernoulli_init": lambda x, other, key: kernels.bernoulli_init(x, 0.03, key),
    "uniform_init": lambda x, other, key: kernels.uniform_init(x, 0.03, key, 1),
    "normal_init": lambda x, other, key: kernels.normal_init(x, 0.03, key, box=False),
    "auto_augment": lambda x, other, key: kernels.auto_augment(x, key, cutout=2),
    "gather_batch": _gather,
    "lipschitz_ratio": _ratio,
    "sgd_average": _sgd,
}
each_kernel = pytest.mark.parametrize("name", CALLS)
each_device = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def arguments(count=3, device="cpu", dtype=torch.float32):
    x, other = (torch.rand(count, 3, 6, 8, device=device).to(dtype) for _ in range(2))
    return x, other, kernels.make_key(1, 2, device)


def everything(*given):
    return [call(*given) for call in CALLS.values()]


def test_every_public_kernel_is_covered():
    assert {*CALLS, "make_key"} == set(kernels.__all__)


@each_device
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_they_compile_as_one_graph(where, dynamic):
    torch.compiler.reset()
    backend = "inductor" if where == "cuda" else "aot_eager"
    compiled = torch.compile(everything, fullgraph=True, dynamic=dynamic, backend=backend)
    for count in (4, 5) if dynamic else (4,):
        given = arguments(count, where)
        with torch.compiler.set_stance("fail_on_recompile" if count == 5 else "default"):
            torch.testing.assert_close(compiled(*given), everything(*given))


@pytest.mark.exhaustive
def test_inductor_keeps_layouts_mutations_and_gradients():
    torch.compiler.reset()
    x, other, key = arguments()
    given = x.contiguous(memory_format=torch.channels_last).requires_grad_(), other, key

    def some(*given):
        return [
            CALLS[name](*given) for name in ("lipschitz_ratio", "sign_step", "uniform_init", "sgd_average")
        ]

    found, expected = torch.compile(some, fullgraph=True)(*given), some(*given)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(results[0], given[0]) for results in (found, expected)))


@each_device
def test_a_users_graph_follows_its_inputs_and_its_key(where):
    graphs = CudaGraphs(torch.device(where, 0)) if where == "cuda" else TapeGraphs()
    x, other, key = given = arguments(device=where)
    with graphs.warming():
        everything(*given)
    with graphs.recording() as replay:
        results = everything(*given)
    x.uniform_(), other.uniform_(), key[1:].add_(1)
    replay()
    torch.testing.assert_close(results, everything(*given))


@each_device
@each_kernel
def test_opcheck(name, where):
    calls = []

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == NAMESPACE:
                calls.append((func, [a.clone() if isinstance(a, torch.Tensor) else a for a in args]))
            return func(*args, **(kwargs or {}))

    with Calls():
        CALLS[name](*arguments(device=where))
    func, args = calls[0]
    for row in args[:4] if name == "lipschitz_ratio" else ():
        row.requires_grad_()
    assert set(torch.library.opcheck(func, args).values()) == {"SUCCESS"}


STRIDES = {
    "sliced": lambda x: x.repeat_interleave(2, 3)[..., ::2],
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "offset": lambda x: torch.cat((x.new_zeros(1), x.flatten()))[1:].view_as(x),
    "expanded": lambda x: x[:1].expand_as(x),
}


@each_kernel
@pytest.mark.parametrize("kernel", ["reference", pytest.param("triton", marks=pytest.mark.triton)])
def test_any_strides(name, kernel, device):
    x, other, key = arguments(device=device if kernel == "triton" else "cpu")
    for restride in STRIDES.values():
        given = restride(x), restride(other)
        expected = CALLS[name](*(tensor.contiguous() for tensor in given), key)
        torch.testing.assert_close(CALLS[name](*given, key), expected)
    last = other.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(CALLS[name](x, last, key), CALLS[name](x, other, key))


@each_kernel
@pytest.mark.parametrize("kernel", ["reference", pytest.param("triton", marks=pytest.mark.triton)])
def test_an_empty_batch(name, kernel, device):
    given = arguments(0, device if kernel == "triton" else "cpu")
    if name == "lipschitz_ratio":
        with pytest.raises(ValueError, match="above 0"):
            CALLS[name](*given)
    else:
        shape = (0,) if name == "sgd_average" else given[0].shape
        assert all(result.shape == shape for result in tensors_in(CALLS[name](*given)))


@each_kernel
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int32], ids=str)
def test_each_type_is_kept_or_refused(name, dtype):
    given = arguments(dtype=dtype)
    if dtype == torch.float64 and name not in ("auto_augment", "gather_batch"):
        assert all(result.dtype == dtype for result in tensors_in(CALLS[name](*given)))
    else:
        # The ratio's caller takes a mean first.
        call = (lambda x, *_: kernels.lipschitz_ratio(*[x] * 6)) if name == "lipschitz_ratio" else CALLS[name]
        with pytest.raises(ValueError, match="float32"):
            call(*given)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: kernels.sign_step(x, x[:2], x, 0.1, 0.1), "Expected shape"),
        (lambda x: kernels.sign_step(x, x.long(), x, 0.1, 0.1), "floating"),
        (lambda x: kernels.plane_step(x, x > 0, x[:, 0, 0, 0]), "floating"),
        (lambda x: kernels.l2_step(x, x, x, 0.1, x[0, 0, 0]), "1 or 3 values"),
        (lambda x: kernels.project(x[:, :0], x[:, :0], 0.1, "l2"), "at least one value"),
        (lambda x: kernels.uniform_init(x[0, 0, 0], 0.1), "batch dimension"),
        (lambda x: kernels.uniform_init(x.to_sparse(), 0.1), "strided"),
        (lambda x: kernels.lipschitz_ratio(x.long(), x.long(), x, x, x, x), "floating"),
        (lambda x: kernels.lipschitz_ratio(*[x[:, 0, 0, 0]] * 4, x, x), "a row"),
        (lambda x: kernels.lipschitz_ratio(*[x.to("meta")] * 4, x, x), "device"),
        (lambda x: kernels.sgd_average(x.flatten()[::2], average=x, blend=x), "contiguous vector"),
        (lambda x: kernels.project(x.to_sparse(), x, 0.1), "strided"),
        (lambda x: kernels.project(x.half(), x, 0.1), "float32"),
        (lambda x: kernels.gather_batch(x[:0], torch.arange(2)), "no pixels"),
        (lambda x: kernels.gather_batch(x, torch.arange(2), pad=2**30), "above"),
        (lambda x: kernels.auto_augment(x, cutout=-1), "negative"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(arguments()[0])


def test_the_ratio_takes_reference_images_of_another_type():
    x, other, _ = arguments()
    assert kernels.lipschitz_ratio(x, other, x, other, x, other.double()).dtype == torch.float32


def test_gathered_images_are_constants():
    assert not kernels.gather_batch(torch.rand(2, 3, 3, 1, requires_grad=True), torch.arange(2)).requires_grad


@pytest.mark.parametrize("kernel", ["reference", pytest.param("triton", marks=pytest.mark.triton)])
def test_autograd_notices_a_step_between_forward_and_backward(kernel, device):
    weights = torch.rand(5, device=device if kernel == "triton" else "cpu", requires_grad=True)
    loss = weights.square().sum()
    kernels.sgd_average(weights, torch.ones_like(weights), torch.zeros_like(weights), weights.new_ones(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
