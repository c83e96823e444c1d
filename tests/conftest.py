import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.support.tape import TapeGraphs

os.environ["FASTCORE_AT_STRICT"] = "1"
# A background job starts with these ignored, which a run respects. The tests send them.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

HAS_GPU = torch.cuda.is_available()
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="a skipped test or module fails the run")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--fail-on-skip") and reporter and reporter.stats.get("skipped"):
        for report in reporter.stats["skipped"]:
            reporter.write_line(f"\nMust not skip: {report.nodeid}: {report.longrepr[-1]}", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


# First, so that `-m` sees the marks.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "short_reference" in item.fixturenames:
            item.add_marker(pytest.mark.reference)
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        elif item.get_closest_marker("triton") and not (HAS_GPU or INTERPRETING):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device or TRITON_INTERPRET=1"))


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Tests leave no marks in the user's cache. On a GPU they use it, since tuning again takes minutes."""
    if not HAS_GPU:
        os.environ["FASTCORE_AT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """Where tests marked `triton` put their tensors, so that the real kernels run."""
    return torch.device("cuda" if HAS_GPU and not INTERPRETING else "cpu")


@pytest.fixture(scope="session")
def outside_data():
    """Real data sets, which are not part of the repository."""
    folder = Path(os.environ.get("FASTCORE_AT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("FASTCORE_AT_TEST_DATA names no folder of real data")
    return folder


@pytest.fixture
def graphs(monkeypatch):
    """Makes the engine capture on the CPU, with a stand-in for CUDA graphs."""
    stand_in = TapeGraphs()
    monkeypatch.setattr("fastcore_at.engine.capture.graphs_for", lambda device: stand_in)
    return stand_in


@pytest.fixture
def lenient(monkeypatch):
    """As users run: a failed fast path gives way to a slower one."""
    monkeypatch.delenv("FASTCORE_AT_STRICT")
    monkeypatch.setattr("fastcore_at.kernels.fallback.abandoned", {})


@pytest.fixture
def short_reference(monkeypatch):
    """pyautoattack, with few enough steps for a test. A linear model needs no more."""
    package = pytest.importorskip("pyautoattack")
    standard = package.AutoAttack._set_version

    def short(suite, version):
        standard(suite, version)
        suite.apgd.n_iter = suite.apgd_targeted.n_iter = suite.fab.n_iter = suite.square.n_queries = 10

    monkeypatch.setattr(package.AutoAttack, "_set_version", short)
    monkeypatch.setitem(sys.modules, "autoattack", None)
    return package
