// Each thread moves UNROLL packs of every operand straight between global memory and registers.
// With a VECTOR of 1 this is the strided schedule.
constexpr int STEP = THREADS * VECTOR;
#define FOR_PACKS(u, i) KG_UNROLL for (Index u = 0, i = first; u < UNROLL; ++u, i += STEP)

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Params p) {
  const Index first = (Index)blockIdx.x * (STEP * UNROLL) + threadIdx.x * VECTOR;
  // Nearly every thread has only whole, aligned packs. It gets code of its own without a jump,
  // since a kernel of 2 µs feels every miss in the instruction cache. A long function is not worth compiling twice.
  bool plain = first + (UNROLL - 1) * STEP + VECTOR <= p.count;
  FOR_PACKS(u, i) KG_UNROLL for (int k = 0; k < OPERANDS; ++k) plain &= is_one_access(p, k, i);
  follow_previous_kernel();
  KG_FUSED_KERNEL();

  if (plain && OPERATIONS <= 64) {
    Pack packs[UNROLL][OPERANDS];
    {
      KG_PHASE("load");
      FOR_PACKS(u, i) FOR_INPUTS(k) packs[u][k] = load_aligned(address(p, k, offset_of(p, k, i)), pack_bytes(k));
    }
    {
      KG_PHASE("compute");
      FOR_PACKS(u, i) compute(packs[u], p.scalars);
    }
    KG_PHASE("store");
    FOR_PACKS(u, i) FOR_OUTPUTS(k) store_aligned(address(p, k, offset_of(p, k, i)), pack_bytes(k), packs[u][k]);
    return;
  }

  _Pragma("unroll 1") for (Index u = 0, i = first; u < UNROLL && i < p.count; ++u, i += STEP) {
    const int lanes = lanes_within(p.count - i);
    Pack packs[OPERANDS];
    {
      KG_PHASE("load");
      Fetched fetched[OPERANDS];
      FOR_INPUTS(k) fetched[k] = fetch(p, k, i, lanes);
      FOR_INPUTS(k) packs[k] = fetched[k].join(k);
    }
    {
      KG_PHASE("compute");
      compute(packs, p.scalars);
    }
    KG_PHASE("store");
    FOR_OUTPUTS(k) store(p, k, i, lanes, packs[k]);
  }
}
