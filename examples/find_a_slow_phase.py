"""Which phase of a kernel is slow? Scopes say. It runs on a GPU, or on sim without one."""

import numpy as np

import kgauge as kg

SOURCE = """
#include <kgauge/scope.cuh>

__global__ void normalise(float* x, int columns) {
  KG_TRACE_KERNEL();
  float* row = x + blockIdx.x * columns;
  float sum = 0;
  {
    KG_SCOPE("sum");  // every thread adds up the whole row
    for (int i = 0; i < columns; ++i) sum += row[i];
  }
  __syncthreads();
  KG_SCOPE("scale");
  for (int i = threadIdx.x; i < columns; i += blockDim.x) row[i] /= sum;
}
"""

rows, columns = 132, 4096
x = np.random.default_rng(0).random((rows, columns), np.float32)
if kg.current_platform() == "cuda":
    import torch

    x = torch.from_numpy(x).cuda()

normalise = kg.Kernel(SOURCE, "normalise")
with kg.trace(output="slow_phase.pftrace") as t, kg.zone("step"):
    normalise.launch(rows, 128, x, columns)

print(t.summary())
shares = t.summary().kernels["normalise"].shares[""]
print(f"The slow phase is {max(shares, key=shares.get)!r}. Open slow_phase.pftrace at ui.perfetto.dev.")
