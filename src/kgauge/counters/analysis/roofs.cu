// Eight independent chains hide the latency of the FMA pipe.
extern "C" __global__ void kg_roof_fma(float* out, float scale, int rounds) {
  float chain[8];
#pragma unroll
  for (int c = 0; c < 8; c++) chain[c] = threadIdx.x + c;
  for (int round = 0; round < rounds; round++) {
#pragma unroll
    for (int step = 0; step < 256; step++) chain[step % 8] = fmaf(chain[step % 8], scale, scale);
  }
  float sum = 0;
#pragma unroll
  for (int c = 0; c < 8; c++) sum += chain[c];
  out[blockIdx.x * blockDim.x + threadIdx.x] = sum;
}
