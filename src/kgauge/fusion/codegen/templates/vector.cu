// Each thread moves up to UNROLL packs of every operand straight between global memory and registers.
// With a VECTOR of 1 this is the strided schedule. Without EDGES, every pack is whole and aligned.
#define FOR_PACKS(u, i) KG_UNROLL for (Index u = 0, i = first; u < PACKS; ++u, i += blockDim.x * VECTOR)

template <int PACKS> KG_INLINE bool is_plain(const Params& p, Index first) {
  bool possible = OPERATIONS <= 128;  // a long function is not worth compiling twice
  KG_UNROLL for (int k = 0; k < OPERANDS; ++k) possible &= VECTOR == 1 || (access_of(k) != SHIFTED && access_of(k) != SCATTERED);
  const Index end = first + (Index)((PACKS - 1) * blockDim.x + 1) * VECTOR;
  return possible && (UNROLL == 1 || p.tiling.unroll == PACKS) && end <= p.tiling.aligned_count;
}

// Nearly every thread has only whole, aligned packs. It gets code of its own without a jump, since a kernel of 2 µs
// feels every miss in the instruction cache. This is a macro because scopes must stand in the kernel's own body.
#define RUN_PLAIN(COUNT)                                                                                            \
  {                                                                                                                 \
    constexpr int PACKS = COUNT;                                                                                    \
    Pack packs[PACKS][OPERANDS];                                                                                    \
    {                                                                                                               \
      KG_PHASE("load");                                                                                             \
      FOR_PACKS(u, i) FOR_INPUTS(k) packs[u][k] = read_pack(p, k, address(p, k, offset_of(p, k, i)));               \
      FOR_PACKS(u, i) FOR_INPUTS(k) KG_ARRIVED(packs[u][k]);                                                        \
    }                                                                                                               \
    {                                                                                                               \
      KG_PHASE("compute");                                                                                          \
      FOR_PACKS(u, i) compute(packs[u], p.scalars);                                                                 \
    }                                                                                                               \
    KG_PHASE("store");                                                                                              \
    FOR_PACKS(u, i) FOR_OUTPUTS(k) store_aligned(address(p, k, offset_of(p, k, i)), pack_bytes(k), packs[u][k]);    \
    return;                                                                                                         \
  }

#ifdef KERNEL
extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Params p) {
  const unsigned block = blockIdx.x;
#else
KG_INLINE void run(const Params& p, unsigned block) {  // for a kernel that has other work in its other blocks
#endif
  const Index unroll = UNROLL == 1 ? 1 : p.tiling.unroll, step = blockDim.x * VECTOR;
  const Index first = (Index)block * step * unroll + (Index)threadIdx.x * VECTOR;
  const bool plain_single = VECTOR > 1 && UNROLL > 1 && is_plain<1>(p, first), plain = is_plain<UNROLL>(p, first);
  follow_previous_kernel();
  KG_FUSED_KERNEL();
  if constexpr (!EDGES) {
    if constexpr (UNROLL == 2) if (first + step < p.count) RUN_PLAIN(2)
    if (first < p.count) RUN_PLAIN(1)
  } else {
    if (plain_single) RUN_PLAIN(1)
    if (plain) RUN_PLAIN(UNROLL)

    _Pragma("unroll 1") for (Index u = 0, i = first; u < unroll && i < p.count; ++u, i += step) {
      const int lanes = lanes_within(p.count - i);
      Pack packs[OPERANDS];
      {
        KG_PHASE("load");
        Fetched fetched[OPERANDS];
        FOR_INPUTS(k) fetched[k] = fetch(p, k, i, lanes);
        FOR_INPUTS(k) packs[k] = fetched[k].join(k);
        FOR_INPUTS(k) KG_ARRIVED(packs[k]);
      }
      {
        KG_PHASE("compute");
        compute(packs, p.scalars);
      }
      KG_PHASE("store");
      FOR_OUTPUTS(k) store(p, k, i, lanes, packs[k]);
    }
  }
}
