import numpy as np
import pytest

from fastcore_at import InputError
from fastcore_at.methods import METHODS
from fastcore_at.training.presets import image_size_for
from fastcore_at.training.schedule import rates_at
from fastcore_at.training.settings import Settings, resolve
from fastcore_at.training.splits import split
from tests.loaders.samples import assert_same, random_set


@pytest.mark.parametrize("preset", ["svhn", "mnist", "gtsrb", "digits"])
def test_no_method_mirrors_digits_or_signs(preset):
    assert not [name for name, method in METHODS.items() if resolve(method, {}, preset, (3, 32, 32))[0].flip]


@pytest.mark.parametrize("name", ["n-fgsm", "grad-align"])
def test_svhns_attack_rises_over_five_epochs(name):
    settings, method = resolve(METHODS[name], {}, "svhn", (3, 32, 32))
    assert method.ramp_until * settings.epochs == pytest.approx(5)


def test_fgsm_rs_has_its_papers_imagenet_phases_and_rates():
    settings, method = resolve(METHODS["fgsm-rs"], {}, "imagenet", (3, 288, 288))
    assert [round(share * settings.image_size) for share in settings.phase_sizes] == [128, 224]
    assert [share * settings.batch_size for share in settings.phase_batches] == [512, 224]
    rates = [rates_at(settings, epoch, settings.epochs) for epoch in (0, 1, 6, 12, 15)]
    np.testing.assert_allclose(rates, [(rate, 0.9) for rate in (0, 0.4, 0.04, 0.004, 0.0004)])
    assert (method.eps, settings.decay_norms) == (4 / 255, False)


def test_the_users_image_size_wins_over_a_presets():
    given = [{}, {"preset": "gtsrb"}, {"preset": "gtsrb", "image_size": 48}]
    assert [image_size_for(keys) for keys in given] == [None, 32, 48]


def test_extra_data_is_checked_and_never_held_out():
    data, extra = random_set(30), random_set(9)
    splits = split(data, data.fingerprint(), {"data": data, "extra_data": extra}, Settings())
    assert_same(splits.extra, extra)
    assert len(splits.train) + len(splits.validation) == 30
    for wrong, cause in [(data, "would be trained on"), (random_set(classes=5), "has label 4")]:
        with pytest.raises(InputError, match=cause):
            split(data, data.fingerprint(), {"data": data, "extra_data": wrong}, Settings())
