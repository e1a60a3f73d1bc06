// A block handles one tile of the 2-D domain. Staged operands pass through shared memory by TMA.
extern __shared__ __align__(128) char tiles[];

KG_INLINE char* tile_of(const Params& p, int k) { return tiles + (int)p.tiling.slot_elements * bytes_before(k); }

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Params p) {
  const Tiling& t = p.tiling;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  const Index tile_row = t.inner_tiles.quotient(blockIdx.x), tile_column = blockIdx.x - tile_row * t.inner_tiles.value;
  const Index outer = tile_row * t.tma_tile_outer, inner = tile_column * t.tma_tile_inner;
  const int tile_elements = t.tma_tile_outer * t.tma_tile_inner;
  kg::Barrier* barrier = (kg::Barrier*)tile_of(p, OPERANDS);

  if (thread == 0) {
    kg::barrier_init(barrier, 1);
    kg::barrier_arrive_expect(barrier, tile_elements * bytes_before(INPUTS));
  }
  follow_previous_kernel();
  KG_FUSED_KERNEL();
  {
    KG_PHASE("load");
    if (thread == 0) FOR_INPUTS(k) if (slot(k) >= 0) kg::tma_load_2d(tile_of(p, k), &p.maps[slot(k)], inner, outer, barrier);
    __syncthreads();
    kg::barrier_wait(barrier, 0);
  }

  for (int first = thread * VECTOR; first < tile_elements; first += threads * VECTOR) {
    const Index row = t.tile_row_elements.quotient(first), column = inner + first - row * t.tma_tile_inner;
    if (outer + row >= t.tma_domain_outer || column >= t.tma_domain_inner) continue;
    const Index i = (outer + row) * t.tma_domain_inner + column;
    const int lanes = lanes_within(t.tma_domain_inner - column);
    Pack packs[OPERANDS];
    {
      KG_PHASE("compute");
      Fetched fetched[OPERANDS];
      FOR_INPUTS(k) if (slot(k) < 0) fetched[k] = fetch(p, k, i, lanes);
      FOR_INPUTS(k) packs[k] = slot(k) < 0 ? fetched[k].join(k) : load_aligned(tile_of(p, k) + first * itemsize(k), pack_bytes(k));
      compute(packs, p.scalars);
    }
    KG_PHASE("store");
    FOR_OUTPUTS(k) {
      if (slot(k) < 0) store(p, k, i, lanes, packs[k]);
      else store_aligned(tile_of(p, k) + first * itemsize(k), pack_bytes(k), packs[k]);
    }
  }

  if (bytes_before(OPERANDS) > bytes_before(INPUTS)) {
    kg::fence_async_shared();
    __syncthreads();
    if (thread == 0) {
      FOR_OUTPUTS(k) if (slot(k) >= 0) kg::tma_store_2d(&p.maps[slot(k)], tile_of(p, k), inner, outer);
      kg::finish_stores();
    }
  }
}
