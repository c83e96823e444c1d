"""Every kernel: its values, its builds, its capture and its devices."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastcore_at import kernels
from fastcore_at.kernels import launch
from fastcore_at.kernels.operator import NAMESPACE
from fastcore_at.kernels.rehearsal import Rehearsal
from tests.kernels.cases import CASES
from tests.support.builds import ARCHITECTURES, SMALL_ARCHITECTURES, check_build, check_fit
from tests.support.tape import NoSyncs, tensors_in

each_case = pytest.mark.parametrize("case", CASES)


def rehearse(case, shape):
    with launch.recording() as launches, Rehearsal():
        CASES[case](shape, "meta")
    assert launches
    return launches


@pytest.mark.triton
@each_case
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (5, 3, 7, 9), (2, 3, 67, 45)], ids=str)
def test_kernel_agrees_with_its_reference(case, shape, device, monkeypatch):
    with launch.recording() as launches:
        ours = tensors_in(CASES[case](shape, device))
    assert launches
    torch.manual_seed(0)
    monkeypatch.setattr("fastcore_at.kernels.operator.runs_triton", lambda device: False)
    for found, expected in zip(ours, tensors_in(CASES[case](shape, device)), strict=True):
        share = 2e-3 if found.dtype == torch.float16 else 3e-6
        torch.testing.assert_close(found, expected, rtol=0, atol=share * float(expected.detach().abs().max()))
        assert found.stride() == expected.stride()


@each_case
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernel_builds_without_spills(case, architecture):
    for recorded in rehearse(case, (128, 3, 32, 32)):
        check_build(recorded, architecture)


@each_case
def test_kernel_builds_where_a_launch_turns_every_size_into_a_constant(case):
    for recorded in rehearse(case, (1, 1, 1, 1)):
        check_fit(recorded, 90)


@pytest.mark.exhaustive
@each_case
@pytest.mark.parametrize("architecture", SMALL_ARCHITECTURES)
def test_kernel_fits_a_desktop_gpu(case, architecture):
    for recorded in rehearse(case, (256, 3, 224, 224)):
        check_fit(recorded, architecture)


@pytest.mark.parametrize("case", ["l2", "plane-l2", "lipschitz-paper", "gather"])
def test_a_sample_past_32_bit_offsets_goes_to_the_reference(case):
    with launch.recording() as launches, Rehearsal():
        CASES[case]((1, 2, 2**15, 2**15), "meta")
    assert all(recorded.kernel.__name__ == "_slopes_kernel" for recorded in launches)


@pytest.mark.triton
def test_gather_reaches_the_end_of_a_set_past_2_to_the_32_bytes(device):
    # Only the last image is ever touched, so the CPU never maps the rest.
    images = torch.empty(2**22 + 2, 32, 32, 1, dtype=torch.uint8, device=device)
    images[-1] = 51
    with launch.recording() as launches:
        batch = kernels.gather_batch(images, torch.tensor([len(images) - 1], device=device))
    assert launches and batch.eq(0.2).all()


@pytest.mark.parametrize("case", ["sign", "l2", "bernoulli", "lipschitz-authors", "gather", "sgd-average"])
def test_kernel_moves_16_bytes_a_thread_past_2_to_the_31_elements(case):
    built = check_build(rehearse(case, (2**14, 3, 224, 224))[0], 90)
    assert ("st.global.v4" if case == "gather" else "ld.global.v4") in built.ptx


@pytest.mark.gpu
def test_kernels_reach_the_end_of_a_tensor_past_2_to_the_31_elements():
    from fastcore_at.kernels.operator import OPERATORS

    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB")
    x = torch.full((2**11 + 1, 2**20), 0.5, device="cuda")
    assert OPERATORS["linf_step"].triton(x, x, x, 0.25, None, 0.125, None, True)[-1].eq(0.625).all()


@each_case
def test_operator_passes_opcheck(case):
    calls = []

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == NAMESPACE:
                calls.append((func, [a.detach().clone() if isinstance(a, torch.Tensor) else a for a in args]))
            return func(*args, **(kwargs or {}))

    with Calls():
        CASES[case]((3, 2, 5, 4), "cpu")
    assert calls
    for func, args in calls:
        torch.library.opcheck(func, args, test_utils=("test_schema", "test_faketensor"))


@each_case
def test_reference_stays_on_the_device_and_never_reads_back(case, monkeypatch):
    """The reference is the fallback inside a graph, so it must be fit for capture too."""
    monkeypatch.setattr("fastcore_at.kernels.operator.Operator.accepts", lambda *args: False)
    monkeypatch.setattr(
        "fastcore_at.kernels.make_key", lambda *args: torch.empty(2, dtype=int, device="meta")
    )
    with NoSyncs(), launch.recording() as launches, Rehearsal():
        results = tensors_in(CASES[case]((4, 3, 8, 8), "meta"))
    assert not launches
    assert all(result.is_meta for result in results)
