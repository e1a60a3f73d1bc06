// A fault of each kind, and its fix: FIXED chooses. The line that a finding should name ends in "<- its code".
#include <cuda_fp16.h>
#include <mma.h>

__device__ __forceinline__ int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ __forceinline__ float iterate(float v, float scale, int rounds) {
#pragma unroll 16
  for (int r = 0; r < rounds; r++) v = fmaf(v, scale, 0.25f);
  return v;
}

template <bool FIXED> __global__ void scale_matrix(const float* x, float* y, int n) {
  int a = thread_index() / n, b = thread_index() % n;
  int at = FIXED ? a * n + b : b * n + a;
  y[at] = 2 * x[at];  // <- uncoalesced
}

template <bool FIXED> __global__ void weigh_rows(const float* x, float* y, int taps) {
  __shared__ float tile[128][FIXED ? 33 : 32];
  for (int i = threadIdx.x; i < 128 * 32; i += 128) tile[i / 32][i % 32] = x[blockIdx.x * 128 * 32 + i];
  __syncthreads();
  float sum = 0;
  for (int k = 0; k < taps; k++)
    sum += k * tile[threadIdx.x][k % 32];  // <- bank_conflicts
  y[thread_index()] = sum;
}

template <bool FIXED> __global__ void __launch_bounds__(256, FIXED ? 1 : 8) many_sums(const float* x, float* y, int rounds) {
  float sums[56], v = x[thread_index()];
#pragma unroll
  for (int k = 0; k < 56; k++) sums[k] = k;
#pragma unroll 1
  for (int r = 0; r < rounds; r++)
#pragma unroll
    for (int k = 0; k < 56; k++) sums[k] = fmaf(sums[k], v, sums[(k + 9) % 56]);  // <- spills
  float total = 0;
#pragma unroll
  for (int k = 0; k < 56; k++) total += sums[k];
  y[thread_index()] = total;
}

template <bool FIXED> __global__ void by_parity(const float* x, float* y, int rounds) {
  int i = thread_index();
  if (FIXED) i = i / 64 * 64 + i % 32 * 2 + i / 32 % 2;  // a warp takes the odd or the even elements
  float v = x[i];
  if (i % 2) {  // <- divergence
    for (int r = 0; r < rounds; r++) v = fmaf(v, 0.5f, 0.25f);
  } else {
    for (int r = 0; r < rounds; r++) v = fmaf(v, v, -0.125f) * 0.01f;
  }
  y[i] = v;
}

template <bool FIXED> __global__ void long_chains(const float* x, float* y, int rounds) {  // <- tail_wave
  y[thread_index()] = iterate(x[thread_index()], 0.5f, rounds);
}

template <bool FIXED> __global__ void grid_stride(const float* x, float* y, int n) {  // <- small_grid
  for (int i = thread_index(); i < n; i += gridDim.x * blockDim.x) y[i] = iterate(x[i], 0.5f, 128);
}

template <bool FIXED> __global__ void reverse_blocks(const float4* x, float4* y) {  // <- low_occupancy
  extern __shared__ float4 stage[];
  stage[threadIdx.x] = x[thread_index()];
  __syncthreads();
  y[thread_index()] = stage[blockDim.x - 1 - threadIdx.x];
}

template <bool FIXED> __global__ void damp(const float* x, float* y) {
  float v = x[thread_index()];
  for (int r = 0; r < 32; r++) {
    if (FIXED) v = v * 0.9f + 0.1f;
    else v = v * 0.9 + 0.1;  // <- float64
  }
  y[thread_index()] = v;
}

__device__ __forceinline__ float warp_sum(float v) {
  for (int step = 16; step; step /= 2) v += __shfl_xor_sync(~0u, v, step);
  return v;
}

template <bool FIXED> __global__ void total(const float* x, float* sum) {
  float v = x[thread_index()];
  if (FIXED) {
    __shared__ float of_warp[32];
    v = warp_sum(v);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = v;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    v = warp_sum(of_warp[threadIdx.x]);
    if (threadIdx.x) return;
  }
  atomicAdd(sum, v);  // <- atomic_contention
}

template <bool FIXED> __global__ void prepare_then_mix(const float* x, float* y) {
  __shared__ float tile[1024];
  tile[threadIdx.x] = x[thread_index()];
  __syncthreads();
  const int workers = FIXED ? 1024 : 128;
  if (threadIdx.x < workers)
#pragma unroll 1
    for (int i = threadIdx.x; i < 1024; i += workers) tile[i] = iterate(tile[i], 0.5f, 512);
  __syncthreads();  // <- barrier_wait
  y[thread_index()] = tile[threadIdx.x] + tile[1023 - threadIdx.x];
}

template <bool FIXED> __global__ void add_bytes(const unsigned char* x, unsigned* y, int n) {
  unsigned sum = 0;
  const int threads = gridDim.x * blockDim.x;
  if (FIXED) {
    for (int i = thread_index(); i < n / 16; i += threads) {
      uint4 v = reinterpret_cast<const uint4*>(x)[i];
      const unsigned words[] = {v.x, v.y, v.z, v.w};
      for (unsigned word : words) sum = __dp4a(word, 0x01010101u, sum);
    }
  } else {
#pragma unroll 1
    for (int i = thread_index(); i < n; i += threads) {
      unsigned char v = x[i];  // <- memory_latency
      sum += v;
    }
  }
  y[thread_index()] = sum;
}

// A block of 256 threads makes a 64 x 64 tile of the product.
template <bool FIXED> __global__ void product(const __half* a, const __half* b, float* c, int n) {
  using namespace nvcuda::wmma;
  __shared__ __align__(32) __half left[64][72], right[64][72];
  const int row = threadIdx.x / 16, column = threadIdx.x % 16, warp = threadIdx.x / 32;
  float sums[4][4] = {};
  fragment<accumulator, 16, 16, 16, float> tiles[2];
  for (auto& tile : tiles) fill_fragment(tile, 0);
  a += blockIdx.y * 64 * n, b += blockIdx.x * 64, c += blockIdx.y * 64 * n + blockIdx.x * 64;
  for (int base = 0; base < n; base += 64) {
    for (int r = threadIdx.x / 8, k = threadIdx.x % 8 * 8; r < 64; r += 32) {
      *(uint4*)&left[r][k] = *(const uint4*)&a[r * n + base + k];
      *(uint4*)&right[r][k] = *(const uint4*)&b[(base + r) * n + k];
    }
    __syncthreads();
    for (int k = 0; FIXED && k < 64; k += 16) {
      fragment<matrix_a, 16, 16, 16, __half, row_major> from_a;
      fragment<matrix_b, 16, 16, 16, __half, row_major> from_b;
      load_matrix_sync(from_a, &left[warp / 2 * 16][k], 72);
      for (int t = 0; t < 2; t++) {
        load_matrix_sync(from_b, &right[k][warp % 2 * 32 + t * 16], 72);
        mma_sync(tiles[t], from_a, from_b, tiles[t]);
      }
    }
    for (int k = 0; !FIXED && k < 64; k++)
      for (int i = 0; i < 4; i++)
        for (int j = 0; j < 4; j++)
          sums[i][j] += (float)left[row + 16 * i][k] * (float)right[k][column * 4 + j];  // <- no_tensor_cores
    __syncthreads();
  }
  for (int t = 0; FIXED && t < 2; t++)
    store_matrix_sync(c + warp / 2 * 16 * n + warp % 2 * 32 + t * 16, tiles[t], n, mem_row_major);
  for (int i = 0; !FIXED && i < 4; i++) *(float4*)&c[(row + 16 * i) * n + column * 4] = *(float4*)sums[i];
}
