// Each thread moves UNROLL packs of every operand straight between global memory and registers.
// With a VECTOR of 1 this is the strided schedule.
extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Params p) {
  constexpr int STEP = THREADS * VECTOR;
  const Index first = (Index)blockIdx.x * (STEP * UNROLL) + threadIdx.x * VECTOR;
  follow_previous_kernel();
  KG_FUSED_KERNEL();

  Pack packs[UNROLL][OPERANDS];
  {
    KG_PHASE("load");
    Fetched fetched[UNROLL][OPERANDS] = {};
    KG_UNROLL for (int u = 0; u < UNROLL; ++u) {
      const Index i = first + u * STEP;
      if (i < p.count) FOR_INPUTS(k) fetched[u][k] = fetch(p, k, i, lanes_within(p.count - i));
    }
    KG_UNROLL for (int u = 0; u < UNROLL; ++u) FOR_INPUTS(k) packs[u][k] = fetched[u][k].join(k);
  }
  {
    KG_PHASE("compute");
    KG_UNROLL for (int u = 0; u < UNROLL; ++u) compute(packs[u], p.scalars);
  }
  KG_PHASE("store");
  KG_UNROLL for (int u = 0; u < UNROLL; ++u) {
    const Index i = first + u * STEP;
    if (i < p.count) FOR_OUTPUTS(k) store(p, k, i, lanes_within(p.count - i), packs[u][k]);
  }
}
