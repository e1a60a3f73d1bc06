// One producer warp feeds four consumer warps through a ring of stages in shared memory. Needs sm_90 or newer.
#include <kgauge/ptx.cuh>
#include <kgauge/scope.cuh>

constexpr int CONSUMERS = 128, THREADS = CONSUMERS + 32, TILE = 1024, MAX_STAGES = 8;

__device__ __forceinline__ float work_on(const float* tile) {
  KG_SCOPE("compute");
  float sum = 0;
  for (int i = threadIdx.x; i < TILE; i += CONSUMERS) {
    float value = tile[i];
    for (int round = 0; round < 48; ++round) value = value * 0.5f + 0.25f * tile[i];
    sum += value;
  }
  return sum;
}

__global__ void __launch_bounds__(THREADS) pipeline(const float* x, float* sums, int tiles, int stages, void* scopes) {
  KG_TRACE_KERNEL(scopes);
  __shared__ __align__(128) float ring[MAX_STAGES][TILE];
  __shared__ kg::Barrier full[MAX_STAGES], empty[MAX_STAGES];
  if (threadIdx.x < stages) {
    kg::barrier_init(&full[threadIdx.x], 1);
    kg::barrier_init(&empty[threadIdx.x], CONSUMERS);
  }
  __syncthreads();

  if (threadIdx.x == CONSUMERS) {
    KG_WARP_ROLE("producer");
    for (int t = 0; t < tiles; ++t) {
      const int stage = t % stages;
      if (t >= stages) {
        KG_SCOPE("wait for room");
        kg::barrier_wait(&empty[stage], (t / stages - 1) % 2);
      }
      KG_SCOPE("issue");
      kg::barrier_arrive_expect(&full[stage], sizeof ring[0]);
      kg::bulk_load(ring[stage], x + ((size_t)blockIdx.x * tiles + t) * TILE, sizeof ring[0], &full[stage]);
    }
  } else if (threadIdx.x < CONSUMERS) {
    KG_WARP_ROLE("consumer");
    float sum = 0;
    for (int t = 0; t < tiles; ++t) {
      const int stage = t % stages;
      KG_SCOPE_BEGIN("wait for data");
      kg::barrier_wait(&full[stage], t / stages % 2);
      KG_SCOPE_END("wait for data");
      sum += work_on(ring[stage]);
      kg::barrier_arrive(&empty[stage]);
    }
    sums[blockIdx.x * CONSUMERS + threadIdx.x] = sum;
  }
}

#if !defined(__CUDACC_RTC__) && !defined(KG_SIM)
extern "C" int launch(int blocks, const float* x, float* sums, int tiles, int stages, void* scopes) {
  pipeline<<<blocks, THREADS>>>(x, sums, tiles, stages, scopes);
  return cudaGetLastError();
}
#endif
