// A block handles TILE consecutive elements. Staged inputs come into shared memory by 1-D bulk copies.
extern __shared__ __align__(128) char tiles[];

KG_INLINE char* tile_of(int k) { return tiles + TILE * bytes_before(k); }

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Params p) {
  const Index start = (Index)blockIdx.x * TILE;
  const int elements = p.count - start < TILE ? (int)(p.count - start) : TILE;
  // A copy is a multiple of 16 bytes, whatever the dtype. The few elements after it are loaded the ordinary way.
  const int copied = elements & -16;
  kg::Barrier* barrier = (kg::Barrier*)tile_of(OPERANDS);

  if (threadIdx.x == 0) {
    kg::barrier_init(barrier, 1);
    kg::barrier_arrive_expect(barrier, copied * bytes_before(INPUTS));
  }
  follow_previous_kernel();
  KG_FUSED_KERNEL();
  {
    KG_PHASE("load");
    if (threadIdx.x == 0 && copied)
      FOR_INPUTS(k) if (slot(k) >= 0) kg::bulk_load(tile_of(k), address(p, k, start), copied * itemsize(k), barrier);
    __syncthreads();
    kg::barrier_wait(barrier, 0);
  }

  for (int first = threadIdx.x * VECTOR; first < elements; first += THREADS * VECTOR) {
    const int lanes = lanes_within(elements - first);
    Pack packs[OPERANDS];
    {
      KG_PHASE("compute");
      Fetched fetched[OPERANDS];
      FOR_INPUTS(k) {
        if (slot(k) >= 0 && first < copied) fetched[k] = {load_aligned(tile_of(k) + first * itemsize(k), pack_bytes(k))};
        else fetched[k] = fetch(p, k, start + first, lanes);
      }
      FOR_INPUTS(k) packs[k] = fetched[k].join(k);
      compute(packs, p.scalars);
    }
    KG_PHASE("store");
    FOR_OUTPUTS(k) store(p, k, start + first, lanes, packs[k]);
  }
}
