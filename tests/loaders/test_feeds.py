"""Every loader against the same expectations. Those that need ffcv or DALI run in `make test-extras`."""

import gc
import itertools
import os
import shutil
import sys
import threading
import tracemalloc
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from fastcore_at.engine.engine import Engine
from fastcore_at.engine.options import EngineOptions, Extent
from fastcore_at.errors import FastcoreError, InputError
from fastcore_at.kernels import make_key
from fastcore_at.loaders import ImageSet, feeds, open_source, pack
from fastcore_at.loaders.beton.layout import JPEG_MODE
from fastcore_at.loaders.feeds import choose_loader, evaluation_batches, open_feed
from fastcore_at.loaders.order import Order
from fastcore_at.loaders.streaming.assembly import Assembler
from fastcore_at.loaders.streaming.crops import DRAWS, random_boxes
from fastcore_at.loaders.streaming.host import HostReader
from fastcore_at.loaders.streaming.prefetch import Prefetcher
from fastcore_at.loaders.training_feed import Augmentation
from fastcore_at.methods import create_method
from tests.loaders.samples import IMAGE, LABEL, build_beton, jpeg, smooth
from tests.support.tiny import assert_same_state, quick, sgd, stripes, tiny_resnet

CPU, PLAIN, CROPS = torch.device("cpu"), Augmentation(), Augmentation(resized_crop=0.08)


def extra(name, *modules):
    absent = pytest.mark.skipif(not all(map(find_spec, modules)), reason=f"needs {name}")
    return pytest.param(name, marks=[pytest.mark.extras, absent])


FFCV, DALI = extra("ffcv", "ffcv"), extra("dali", "nvidia", "nvidia.dali")
each_stream = pytest.mark.parametrize("loader", ["torch", FFCV, DALI])
each_device = pytest.mark.parametrize(
    "place", [CPU, pytest.param(torch.device("cuda"), marks=pytest.mark.gpu)]
)
COUNT, SIZE = 23, 24


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Smooth pictures of mixed sizes, no two alike. One is grey, and one a PNG file."""
    root, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for index in range(COUNT):
        size = random.integers(40, 160, 2).tolist()
        image = Image.fromarray(random.integers(0, 256, (3, 3, 3), np.uint8)).resize(size, Image.BICUBIC)
        (root / f"class{index % 3}").mkdir(exist_ok=True)
        path = root / f"class{index % 3}" / f"{index:02}.{'png' if index == 4 else 'jpg'}"
        (image.convert("L") if index == 7 else image).save(path, quality=95)
    return root


@pytest.fixture(scope="module")
def photos(folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("packed") / "photos.beton"
    pack(folder, file, jpeg=True)
    return open_source(file, image_size=SIZE)


def epoch_of(feed, epoch=0, first=0, place=CPU):
    feed.begin(epoch, first)
    drawn = []
    for batch in range(first, len(feed.order.sizes)):
        feed.ready(batch)
        drawn.append(feed.draw(feed.order.sizes[batch], make_key(epoch, batch, place))[:3])
    return [torch.cat(parts).cpu() for parts in zip(*drawn, strict=True)]


def read(loader, data, order, augmentation=PLAIN, place=CPU, **options):
    with open_feed(loader, data, order, augmentation, place, **options) as feed:
        return epoch_of(feed, place=place)


def assert_same(found, expected, levels=0.0):
    """Each image's mean error is at most `levels` of 255."""
    assert all(torch.equal(a, b) for a, b in zip(found[1:], expected[1:], strict=True))
    assert 255 * (found[0] - expected[0]).abs().mean((1, 2, 3)).max() <= levels


def tolerance(loader):
    return 0 if loader in ("resident", "torch") else 3


@pytest.fixture
def unaided(monkeypatch):
    """Counts the samples that our own reader decodes, since it would cover for a broken library."""
    counts, read_on_host = [], HostReader.read

    def counting(reader, indices, *rest):
        counts.append(len(indices))
        return read_on_host(reader, indices, *rest)

    monkeypatch.setattr(HostReader, "read", counting)
    return counts


def test_an_epoch_has_each_sample_once_with_its_own_label():
    data = stripes(44)
    feed = open_feed("resident", data, Order(44, 16), PLAIN, CPU)
    x, y, index = epoch_of(feed)
    assert sorted(index.tolist()) == list(range(44)) and y.tolist() == data.labels[index].tolist()
    assert torch.equal(x, torch.from_numpy(data.images[index]).permute(0, 3, 1, 2) / 255)
    assert not torch.equal(index, epoch_of(feed, 1)[2])


@each_stream
@each_device
def test_a_stream_gives_the_resident_batches_with_ranks_and_extra_data(loader, place, photos, unaided):
    own, extra = photos.take(np.arange(22, 7, -1)), photos.take(slice(8))
    order, augmentation = Order(15, 8, 3, 1, 2, 8, 0.5), Augmentation(2, True, 4, 0.5)
    found, expected = (
        read(name, own, order, augmentation, place, extra=extra) for name in (loader, "resident")
    )
    assert_same(found, expected, tolerance(loader))
    assert bool(unaided) == (loader == "torch")


@pytest.mark.parametrize("loader", ["torch", FFCV])
def test_raw_images_come_unchanged(loader, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (20, 6, 9, 3), np.uint8)
    data = pack((images, np.arange(20) % 4), tmp_path / "raw.beton")
    assert_same(read(loader, data, Order(20, 8)), read("resident", data, Order(20, 8)))


@pytest.mark.parametrize("loader", ["torch", DALI])
def test_a_folder_of_mixed_formats_streams_at_another_size(loader, folder, unaided):
    found, expected = (
        read(name, open_source(folder), Order(COUNT, 8), image_size=16) for name in (loader, "resident")
    )
    assert found[0].shape == (COUNT, 3, 16, 16) and (loader == "torch" or max(unaided) == 1)
    assert_same(found, expected, tolerance(loader))


@pytest.mark.parametrize("image_size", [None, 5])
def test_float_and_grey_images_stream(image_size):
    data = ImageSet(torch.rand(20, 8, 8, 1).numpy(), np.arange(20) % 2)
    assert_same(*(read(name, data, Order(20, 8), image_size=image_size) for name in ("torch", "resident")))


@each_stream
def test_random_crops_are_the_seeded_boxes(loader, photos):
    order = Order(COUNT, COUNT, seed=4)
    x, _, indices = read(loader, photos, order, CROPS)
    boxes = random_boxes(photos.store.sizes[indices], order.crop_draws(0, 0, DRAWS), 0.08)
    for image, index, (top, left, height, width) in zip(x, indices, boxes, strict=True):
        part = Image.fromarray(photos.pixels(index)[top : top + height, left : left + width])
        expected = np.asarray(part.resize((SIZE, SIZE), Image.BILINEAR))
        assert np.abs(255 * image.permute(1, 2, 0).numpy() - expected).mean() < 4


def test_ranks_augment_differently_under_one_key():
    data = ImageSet(stripes(1).images.repeat(16, 0), np.zeros(16, int))
    first, second = (
        read("resident", data, Order(16, 16, 0, rank, 2), Augmentation(2))[0] for rank in range(2)
    )
    assert not torch.equal(first, second)


@pytest.mark.parametrize("loader", ["resident", "torch", FFCV, DALI])
def test_a_feed_resumes_at_its_place(loader, photos):
    with open_feed(loader, photos, Order(COUNT, 4), PLAIN if loader == "resident" else CROPS, CPU) as feed:
        _, second, third = (epoch_of(feed, epoch) for epoch in range(3))
        assert_same(epoch_of(feed, 1, first=2), [part[8:] for part in second])
        # A run may be saved between an epoch's last step and its close.
        feed.begin(1, 6)
        assert_same(epoch_of(feed, 2), third)


@each_stream
@each_device
def test_evaluation_counts_each_sample_once(loader, place, photos):
    data = photos.take(slice(17))
    with torch.inference_mode():
        ranks = [
            list(evaluation_batches(data, 8, place, loader=loader, rank=rank, world=2)) for rank in range(2)
        ]
    x, y, index = (torch.cat([batch[part] for batch in itertools.chain(*ranks)]).cpu() for part in range(3))
    assert sorted(index.tolist()) == list(range(17)) and y.tolist() == data.labels[index].tolist()
    assert_same(
        [x], [torch.from_numpy(data.load().images[index]).permute(0, 3, 1, 2) / 255], tolerance(loader)
    )


@each_stream
@pytest.mark.parametrize("damage", ["header", "tables"])
@pytest.mark.filterwarnings("ignore:DALI failed")
def test_an_image_that_is_damaged_in_mid_run_is_replaced(loader, damage, photos, tmp_path):
    data = open_source(shutil.copy(photos.store.file.path, tmp_path), image_size=SIZE)
    sound = torch.from_numpy(photos.load().images).permute(0, 3, 1, 2) / 255
    content = bytes(data.store.jpeg(5))
    with data.store.file.path.open("r+b") as file:
        file.seek(file.read().index(content) + (0 if damage == "header" else content.index(b"\xff\xc4") + 4))
        file.write(b"\xfe" * 20)
    with open_feed(loader, data, Order(COUNT, 8), PLAIN, CPU) as feed:
        with pytest.warns(match="Sample 5 would not decode") as caught:
            epochs = [epoch_of(feed, epoch) for epoch in range(2)]
        assert list(feed.failures) == [5] and sum("Sample" in str(each.message) for each in caught) == 1
    for x, y, index in epochs:
        assert len(index) == COUNT and set(index.tolist()) == set(range(COUNT)) - {5}
        assert_same([x, y], [sound[index], torch.from_numpy(data.labels[index])], tolerance(loader))


def test_evaluation_counts_a_lost_file_as_black_and_training_stops_when_all_are_lost(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("fastcore_at.loaders.folders.scan.KEPT_BYTES", 0)
    data = open_source(shutil.copytree(folder, tmp_path / "copy"), image_size=SIZE)
    Path(data.store.paths[2]).unlink()
    with pytest.warns(match="Sample 2 .*06.jpg"):
        ((x, y, _, _),) = evaluation_batches(data, 64, CPU)
    assert y.tolist() == data.labels.tolist() and (x.amax((1, 2, 3)) == 0).nonzero().tolist() == [[2]]
    shutil.rmtree(tmp_path / "copy")
    with pytest.raises(InputError, match="can no longer be read"):
        read("torch", data, Order(COUNT, 8))


def held():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = threading.active_count(), len(list(Path("/proc/self/fd").iterdir()))
    return counts, tracemalloc.get_traced_memory()[0], pages * os.sysconf("SC_PAGE_SIZE")


def assert_no_leak(action, times, rest=lambda: None):
    """Threads `rest` first: Python can crash if one allocates just as tracemalloc starts or stops."""
    for turn in range(20):
        action(turn)
    rest()
    tracemalloc.start()
    try:
        counts, traced, resident = held()
        for turn in range(times):
            action(turn)
        rest()
        after = held()
    finally:
        tracemalloc.stop()
    assert after[0] == counts and after[1] - traced < 600_000 and after[2] - resident < 20e6


@each_stream
def test_breaking_out_of_an_epoch_1000_times_leaks_nothing(loader, photos):
    threads = threading.active_count()
    with open_feed(loader, photos, Order(COUNT, 2), PLAIN, CPU, workers=1) as feed:
        assert_no_leak(lambda epoch: (feed.begin(epoch), feed.ready(0)), 1000, feed.mutated)
    assert threading.active_count() == threads


def test_leaving_an_evaluation_pass_leaks_nothing():
    data = ImageSet(np.zeros((12, 128, 128, 3), np.uint8), np.arange(12))
    assert_no_leak(lambda _: next(evaluation_batches(data, 2, CPU)), 100)


def trained(loader, method, place):
    torch.manual_seed(1)
    model, order = tiny_resnet().to(place), Order(84, 8)
    method, extent = (
        create_method(method, **quick(method)),
        Extent(samples=84, batches_per_epoch=11, epochs=2),
    )
    engine = Engine(model, sgd(model), method, EngineOptions(), 3, extent)
    engine.begin(torch.zeros(2, 3, 8, 8, device=place), 8, pad=1)
    with open_feed(loader, stripes(84), order, Augmentation(1, True), place) as feed:
        for epoch in range(2):
            feed.begin(epoch)
            for (batch, size), _ in itertools.product(
                enumerate(order.sizes), range(method.updates_per_batch())
            ):
                feed.ready(batch)
                engine.prepare(feed, size)()
    assert engine.captured
    return model.state_dict() | engine.state_dict()


@each_device
@pytest.mark.parametrize("method", ["atta", "free"])
def test_a_captured_step_learns_the_same_from_a_stream(method, place, request):
    if place == CPU:
        request.getfixturevalue("graphs")
    assert_same_state(
        trained("torch", method, place), trained("resident", method, place), 1e-5 * (place != CPU)
    )


def test_no_batch_is_in_the_making_during_a_capture(graphs, monkeypatch):
    gate, filling, busy = threading.Event(), [], []
    fill, rest, record = Assembler.fill, Prefetcher.rest, graphs.recording

    def held_back(assembler, slot, job):
        filling.append(job)
        if not np.array_equal(job.indices, Order(84, 8).indices(0)[:8]):
            gate.wait(10)
        fill(assembler, slot, job)
        filling.pop()
        return {}

    monkeypatch.setattr(Assembler, "fill", held_back)
    monkeypatch.setattr(Prefetcher, "rest", lambda prefetcher: gate.set() or rest(prefetcher))
    monkeypatch.setattr(graphs, "recording", lambda: busy.append(len(filling)) or record())
    trained("torch", "atta", CPU)
    assert busy and not any(busy)


@pytest.mark.parametrize("loader", [FFCV])
def test_a_stream_reads_the_file_that_was_opened_though_another_has_its_name(
    loader, folder, tmp_path, lenient
):
    data = pack(folder, tmp_path / "a.beton", image_size=SIZE)
    pack(stripes(2), tmp_path / "a.beton")
    assert_same(*(read(name, data, Order(COUNT, 8)) for name in (loader, "resident")))


@each_stream
@pytest.mark.parametrize("side", [32, 128])
def test_a_jpeg_that_is_not_of_its_records_size_is_named(loader, side, tmp_path):
    samples = [((JPEG_MODE, 64, 64, jpeg(smooth(size, size))[3]), 0) for size in (64, side, 64)]
    data = open_source(build_beton(tmp_path / "a.beton", [IMAGE, LABEL], samples))
    with pytest.warns(match=f"Sample 1 .*claims {side}x{side}"):
        ((x, *_),) = evaluation_batches(data, 3, CPU, loader=loader)
    assert x[0].any() and torch.equal(x[0], x[2]) and not x[1].any()


@pytest.mark.parametrize("loader", [DALI])
def test_a_library_that_cannot_start_gives_way_to_our_reader(loader, photos, lenient, monkeypatch, caplog):
    monkeypatch.setattr("nvidia.dali.Pipeline.build", Mock(side_effect=RuntimeError("the driver is too old")))
    assert_same(*(read(name, photos, Order(COUNT, 8)) for name in (loader, "resident")))
    assert "Not using the dali loader" in caplog.text and "too old" in caplog.text


def test_batches_that_would_not_fit_in_memory_are_refused(photos):
    with pytest.raises(InputError, match="8 images of 999999x999999 pixels: too large for memory"):
        open_feed("torch", photos, Order(COUNT, 8), PLAIN, CPU, image_size=999_999)


@pytest.mark.gpu
def test_no_buffer_is_reused_while_a_busy_gpu_has_yet_to_read_it():
    data, order, place = stripes(400), Order(400, 8), torch.device("cuda")
    key, drawn = make_key(0, device=place), []
    with open_feed("torch", data, order, PLAIN, place) as feed:
        feed.begin(0)
        for batch in range(50):
            torch.cuda._sleep(5_000_000)
            feed.ready(batch)
            drawn.append(feed.draw(8, key)[:3])
    assert_same([torch.cat(parts).cpu() for parts in zip(*drawn, strict=True)], read("resident", data, order))


def test_auto_says_what_it_chose_and_why(photos, monkeypatch):
    assert (
        str(choose_loader("auto", photos, PLAIN, CPU)) == "resident: the 0.04 MiB of images fit on the device"
    )
    assert str(choose_loader("auto", stripes(), CROPS, CPU)).startswith("torch: random resized crops")
    monkeypatch.setattr(feeds, "memory_limit", lambda: photos.nbytes)
    monkeypatch.setitem(sys.modules, "fastcore_at.loaders.streaming.ffcv_decoder", None)
    choice = choose_loader("auto", photos, PLAIN, CPU, extra=photos)
    assert choice.name == "torch" and "are over" in choice.reason
    with pytest.raises(InputError, match=r"cannot be imported.*fastcore-at\[ffcv\]"):
        choose_loader("ffcv", photos, PLAIN, CPU)


@pytest.mark.extras
def test_auto_takes_ffcv_for_a_packed_file_and_leaves_the_thread_count(photos, folder):
    assert [choose_loader("auto", data, CROPS, CPU).name for data in (photos, open_source(folder))] == [
        "ffcv",
        "torch",
    ]
    threads = torch.get_num_threads()
    open_feed("ffcv", photos, Order(COUNT, 8), CROPS, CPU, workers=threads + 1).close()
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    "loader, options, message",
    [
        ("webdataset", {}, "Unknown loader"),
        ("ffcv", {}, "only a .beton file"),
        ("dali", {}, "only JPEG images"),
        ("resident", {"augmentation": CROPS}, "no resized crops"),
        ("torch", {"order": Order(9, 4)}, "other numbers of samples"),
        (
            "torch",
            {
                "extra": ImageSet(np.zeros((2, 4, 4, 3), np.uint8), [0, 1]),
                "order": Order(8, 4, extra=2, extra_share=0.5),
            },
            "the extra images are",
        ),
    ],
)
def test_what_a_loader_cannot_do_is_refused(loader, options, message):
    with pytest.raises(InputError, match=message):
        open_feed(
            loader, stripes(8), **{"order": Order(8, 4), "augmentation": PLAIN, "device": CPU} | options
        )


def test_a_stream_refuses_to_skip_a_batch_or_to_go_on_once_closed():
    with open_feed("torch", stripes(), Order(96, 8), PLAIN, CPU) as feed:
        feed.begin(0)
        with pytest.raises(FastcoreError, match="not the feed's next"):
            feed.ready(1)
    with pytest.raises(FastcoreError, match="closed"):
        feed.ready(0)


@pytest.mark.extras
@pytest.mark.parametrize("jpeg", [False, True])
def test_ffcvs_own_loader_reads_what_pack_writes(jpeg, folder, tmp_path):
    from ffcv.loader import Loader

    data = open_source(folder, image_size=64).load()
    pack(folder, tmp_path / "out.beton", image_size=64, jpeg=jpeg)
    loader = Loader(str(tmp_path / "out.beton"), 8, num_workers=1, drop_last=False)
    x, y = map(torch.cat, zip(*((x.clone(), y.clone()) for x, y in loader), strict=True))
    assert y.flatten().tolist() == data.labels.tolist()
    assert np.abs(x.numpy().astype(int) - data.images).mean((1, 2, 3)).max() <= 3 * jpeg
