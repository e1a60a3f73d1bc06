import numpy as np
import pytest


@pytest.fixture
def zeros(device):
    """Makes an int64 array on the platform under test."""

    def make(count):
        if device == "cpu":
            return np.zeros(count, np.int64)
        import torch

        return torch.zeros(count, dtype=torch.int64, device=device)

    return make
