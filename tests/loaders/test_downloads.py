"""torchvision's own download code, with made-up files in place of the network."""

import gzip
import io
import shutil
import tarfile
from pathlib import Path
from urllib.error import URLError

import pytest

from fastcore_at.errors import InputError
from fastcore_at.loaders import has_split, read_source
from tests.loaders import published
from tests.loaders.samples import save, smooth
from tests.loaders.test_built_in import write_batches


def archive_of(folder, kind):
    return Path(shutil.make_archive(folder, kind, folder)).read_bytes()


def cifar10(root):
    return {"cifar-10-python.tar.gz": archive_of(write_batches(root).parent, "gztar")}


def cifar100(root):
    return {"cifar-100-python.tar.gz": archive_of(published.cifar100_pickle(root).parent, "gztar")}


def svhn(root):
    return {path.name: path.read_bytes() for path in published.svhn(root).iterdir()}


def mnist(root):
    return {
        f"{prefix}-{name}-idx{array.ndim}-ubyte.gz": gzip.compress(published.idx(array))
        for prefix, part in zip(("train", "t10k"), published.SPLITS.values(), strict=True)
        for name, array in {"images": part.images[..., 0], "labels": part.labels}.items()
    }


def gtsrb(root):
    save(root / "a/GTSRB/Training/00002/00000_00000.ppm", smooth(8, 8)).with_name("GT-00002.csv").touch()
    save(root / "b/GTSRB/Final_Test/Images/00000.ppm", smooth(8, 8))
    (published.made(root / "c") / "GT-final_test.csv").write_text("Filename;ClassId\n00000.ppm;2\n")
    names = "GTSRB-Training_fixed.zip", "GTSRB_Final_Test_Images.zip", "GTSRB_Final_Test_GT.zip"
    return {name: archive_of(root / folder, "zip") for name, folder in zip(names, "abc", strict=True)}


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Files by name. Asking for any other fails as it does offline."""
    files = {}

    def respond(request, *_, **__):
        if (name := request.full_url.rpartition("/")[2]) not in files:
            raise URLError("no route")
        response = io.BytesIO(files[name])
        response.url, response.length = request.full_url, len(files[name])
        return response

    monkeypatch.chdir(published.made(tmp_path / "work"))
    monkeypatch.setenv("FASTCORE_AT_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr("urllib.request.urlopen", respond)
    return files


@pytest.mark.parametrize("write", [cifar10, cifar100, svhn, mnist, gtsrb])
def test_a_set_is_downloaded_once_and_offline_its_files_are_named(tmp_path, monkeypatch, served, write):
    kind, files, checked = write.__name__, write(tmp_path / "source"), set()
    assert has_split(kind, "test")
    with pytest.raises(
        InputError, match=rf"download failed.*no route.*unpack it into ./data/{kind}"
    ) as offline:
        read_source(kind)
    assert all(name in str(offline.value).partition("Get ")[2] for name in files)
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} <= {".lock"}

    served.update(files)
    monkeypatch.setattr(
        "torchvision.datasets.utils.check_md5", lambda path, md5: checked.add(Path(path).name) or md5
    )
    assert read_source(kind).kind == kind and checked == files.keys()
    served.clear()
    assert read_source(kind, "test").kind == kind


def test_an_archive_with_another_checksum_is_not_unpacked(tmp_path, served):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo(str(tmp_path / "marker")))
    served["cifar-10-python.tar.gz"] = stream.getvalue()
    with pytest.raises(InputError, match=r"download failed.*corrupted.*https://www.cs.toronto.edu"):
        read_source("cifar10")
    assert not (tmp_path / "marker").exists()
