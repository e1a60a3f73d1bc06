"""Moves NumPy test data into each array library and back."""

from typing import NamedTuple

import numpy as np


class Backend(NamedTuple):
    name: str
    gpu: bool

    def put(self, array):
        array = np.array(array)
        if self.name == "numpy":
            return array
        if self.name == "cupy":
            import cupy

            return cupy.asarray(array)
        import torch

        return torch.from_numpy(array).to("cuda" if self.gpu else "cpu")

    def get(self, array):
        return array if self.name == "numpy" else array.get() if self.name == "cupy" else array.cpu().numpy()


BACKENDS = [Backend("numpy", False), Backend("torch-cpu", False), Backend("torch-cuda", True), Backend("cupy", True)]
