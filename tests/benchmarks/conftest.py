import pytest
import torch


@pytest.fixture(autouse=True)
def _cudnn_restored():
    """The baselines turn cuDNN's tuning on for the whole process."""
    before = torch.backends.cudnn.benchmark
    yield
    torch.backends.cudnn.benchmark = before
