import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ChainDataset, Dataset, TensorDataset

from fastcore_at.errors import InputError
from fastcore_at.loaders import ImageSet, guards, has_split, open_source, read_source
from tests.loaders.samples import assert_same, random_set

DATA = random_set()


class Samples(Dataset):
    def __init__(self, images=DATA.images, transform=lambda image: image):
        self.images, self.transform = images, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]), index % 3


def to_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1) / 255


@pytest.mark.parametrize(
    "transform", [np.array, to_tensor, Image.fromarray, lambda x: Image.fromarray(x).convert("RGBA")]
)
def test_tensors_pictures_and_arrays_read_alike(transform):
    dataset = Samples(transform=transform)
    assert_same(read_source(dataset, "test"), DATA)
    assert not has_split(dataset, "test")


def test_floats_stay_exact_after_images_on_the_grid():
    images = random_set(dtype=np.float32).images
    images[:2] = DATA.images[:2] * np.float32(1 / 255)
    dataset = TensorDataset(torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(DATA.labels))
    assert_same(read_source(dataset), ImageSet(images, DATA.labels))


def test_palette_and_16_bit_pictures_keep_their_values():
    deep = DATA.images[..., 0].astype(np.uint16) * 200
    deep[0] //= 1000
    wanted = ImageSet(deep[..., None].astype(np.float32) / 65535, DATA.labels)
    assert_same(read_source(Samples(deep, Image.fromarray)), wanted)
    palette = Image.new("P", (2, 2), (10, 20, 30))
    assert read_source(Samples([palette])).images[0, 0, 0].tolist() == [10, 20, 30]


def test_mixed_sizes_are_fitted():
    assert read_source(Samples([DATA.images[0], DATA.images[1, :5]]), image_size=4).shape == (3, 4, 4)


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        (Samples(transform=lambda x: x[:, ::-1] if torch.rand(()) < 0.1 else x), "augments on the device"),
        (Samples(transform=lambda x: (to_tensor(x) - 0.5) / 0.25), "normalisation lives in the model"),
        (Samples([DATA.images[0], DATA.images[1, :5]]), "--set image_size=N"),
        (Samples([DATA.images[0], DATA.images[1, ..., 0]]), "3 channels but image 1 has 1"),
        (Samples([]), "empty"),
        (TensorDataset(torch.zeros(2, 3, 8, 8)), r"not an \(image, label\) pair"),
        (TensorDataset(torch.zeros(2, 3, 8, 8), torch.eye(2)), "one-hot"),
        (ChainDataset([]), "indexable"),
    ],
)
def test_unusable_datasets_are_refused_with_the_fix(dataset, cause):
    with pytest.raises(InputError, match=f"the {type(dataset).__name__}: .*{cause}"):
        read_source(dataset)


class Counted(Samples):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_large_dataset_is_lazy_and_its_targets_are_checked(monkeypatch, shift):
    monkeypatch.setattr(guards, "SMALL_SET", 0)
    wanted = random_set(2000)
    dataset = Counted(wanted.images, to_tensor)
    dataset.targets = (wanted.labels + shift).tolist()
    data = open_source(dataset)
    assert (dataset.reads > len(wanted)) == bool(shift)
    assert_same(data, wanted)
    dataset.transform = lambda _: 1 / 0
    with pytest.raises(InputError, match="sample 7 of the Counted: it cannot be read"):
        data.pixels(7)


def test_a_large_dataset_says_that_it_is_rounded_or_needs_a_size(monkeypatch):
    monkeypatch.setattr(guards, "SMALL_SET", 0)
    with pytest.warns(UserWarning, match="rounded"):
        open_source(Samples(random_set(dtype=np.float32).images))
    with pytest.raises(InputError, match="--set image_size=N"):
        open_source(Samples([DATA.images[0], DATA.images[1, :5]]))
