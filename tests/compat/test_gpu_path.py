"""What a GPU would run: the real kernels in a graph, their builds, and the devices that they touch."""

import pytest
import torch
from torch.nn import functional as F

from fastcore_at import compat
from fastcore_at.compat.ascent import Ascent, Given
from fastcore_at.compat.views import CheckedView, View
from fastcore_at.kernels import launch
from fastcore_at.kernels.rehearsal import Rehearsal
from fastcore_at.models import build_model
from tests.compat.support import problem
from tests.support.builds import check_build
from tests.support.tape import NoSyncs, tensors_in

slow_in_the_interpreter = pytest.mark.gpu if torch.cuda.is_available() else pytest.mark.exhaustive


@pytest.mark.triton
@slow_in_the_interpreter
@pytest.mark.parametrize("name, eps", [("PGD", 0.03), ("PGDL2", 0.3)])
def test_a_replay_on_the_real_kernels_is_the_plain_attack(name, eps, device, request, caplog, monkeypatch):
    if device.type == "cpu":
        request.getfixturevalue("graphs")
    model, x, y = problem(2, device, torch.float32)
    attack = getattr(compat.torchattacks, name)(model, eps, eps / 2, steps=1, random_start=False)
    with launch.recording() as launches:
        found = attack(x, y)
    assert len(launches) > 10 and not caplog.records
    compat.set_precision("fp32")
    monkeypatch.setattr("fastcore_at.kernels.operator.runs_triton", lambda device: False)
    assert F.cosine_similarity((found - x).flatten(), (attack(x, y) - x).flatten(), dim=0) > 0.95


class OnMeta(Rehearsal):
    def stock(self, func, args, kwargs):
        result = func(*args, **kwargs)
        assert all(tensor.is_meta for tensor in tensors_in((args, kwargs, result))), func
        return result


@pytest.mark.parametrize("training", [False, True], ids=["fp16", "bf16"])
def test_an_ascent_stays_on_its_device_and_its_steps_build(training):
    model = build_model("resnet8", 10).to("meta").train(training)
    x = torch.empty(128, 3, 32, 32, device="meta", memory_format=torch.channels_last)
    y, number = torch.empty(128, dtype=torch.int64, device="meta"), x.new_empty(())
    given = Given(x, x, number, number, y, y, number, x[:1], x[:1])
    view = View(model, torch.bfloat16, given.affine) if training else CheckedView(model, given.affine)
    with NoSyncs(), launch.recording() as launches, OnMeta(), torch.no_grad(), view.step():
        Ascent("linf", 1, scored=True, spare_pass=True)(view, given)
        Ascent("l2", 1, "astray", box_first=True)(view, given._replace(y=None))
        if not training:
            view.take_verdict()
    steps = [each for each in launches if each.kernel.__name__ in ("_linf_kernel", "_l2_kernel")]
    assert len(steps) == 3 and len(launches) > 50
    for step in steps:
        check_build(step, 90)
