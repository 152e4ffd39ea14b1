"""Fixtures that the property tests share."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _torch_settings():
    """The tensors are small, and idle threads would take the cores of other test processes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(False)
