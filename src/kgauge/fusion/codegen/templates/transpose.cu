// A block handles a TILE × TILE square of the last two axes. Staged operands are contiguous down a column and the
// others along a row, so the staged ones move between memory and shared memory by columns, and from there on by rows.
extern __shared__ __align__(16) char tiles[];

constexpr int PACKS_PER_LINE = TILE / VECTOR, ROUNDS = TILE * PACKS_PER_LINE / THREADS;
constexpr int ROW_AXIS = RANK - 2, COLUMN_AXIS = RANK - 1;

// Lanes that read together are a pack of columns apart, so the XOR puts them in different banks.
KG_INLINE char* staged(int k, int row, int column) {
  return tiles + TILE * TILE * bytes_before(k) + (column * TILE + (row ^ column / VECTOR * VECTOR)) * itemsize(k);
}

struct Line { char* at; Index stride, left; };

KG_INLINE Line line_at(const Params& p, int k, Index batch, Index row, Index column, int axis) {
  const Index rows_left = p.extents[ROW_AXIS].value - row, columns_left = p.extents[COLUMN_AXIS].value - column;
  if (rows_left <= 0 || columns_left <= 0) return {};
  const Index offset = offset_of(p, k, batch, ROW_AXIS) + row * p.strides[k][ROW_AXIS] + column * p.strides[k][COLUMN_AXIS];
  return {address(p, k, offset), p.strides[k][axis], axis == ROW_AXIS ? rows_left : columns_left};
}
KG_INLINE bool is_one_pack(int k, const Line& line) { return line.stride == 1 && line.left >= VECTOR && !misalignment(k, line.at); }

KG_INLINE Pack load_line(const Params& p, int k, const Line& line) {
  Pack pack = {};
  if (access_of(k) == UNIFORM) return line.left ? read_pack(p, k, line.at) : pack;
  if (is_one_pack(k, line)) return read(p, k, line.at, pack_bytes(k));
  FOR_LANES(lane) {
    const char* at = line.at + (long long)line.stride * lane * itemsize(k);
    pack.set_bits(itemsize(k), lane, lane < line.left ? read_element(p, k, at) : 0);
  }
  return pack;
}
KG_INLINE void store_line(int k, const Line& line, const Pack& pack) {
  if (is_one_pack(k, line)) return store_aligned(line.at, pack_bytes(k), pack);
  FOR_LANES(lane) if (lane < line.left) store_element(k, line.at + (long long)line.stride * lane * itemsize(k), pack, lane);
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const __grid_constant__ Params p) {
  const Index band = p.tiling.column_tiles.quotient(blockIdx.x), batch = p.tiling.row_tiles.quotient(band);
  const Index top = (band - batch * p.tiling.row_tiles.value) * TILE;
  const Index left = ((Index)blockIdx.x - band * p.tiling.column_tiles.value) * TILE;
  const int along = threadIdx.x % PACKS_PER_LINE * VECTOR;
  const auto across = [](int round) { return (int)(threadIdx.x + round * THREADS) / PACKS_PER_LINE; };
  follow_previous_kernel();
  KG_FUSED_KERNEL();

  Pack packs[ROUNDS][OPERANDS];
  {
    KG_PHASE("load");
    KG_UNROLL for (int r = 0; r < ROUNDS; ++r) FOR_INPUTS(k) {
      packs[r][k] = load_line(p, k, slot(k) >= 0 ? line_at(p, k, batch, top + along, left + across(r), ROW_AXIS)
                                                 : line_at(p, k, batch, top + across(r), left + along, COLUMN_AXIS));
    }
    KG_UNROLL for (int r = 0; r < ROUNDS; ++r)
      FOR_INPUTS(k) if (slot(k) >= 0) store_aligned(staged(k, along, across(r)), pack_bytes(k), packs[r][k]);
    if (bytes_before(INPUTS)) __syncthreads();
  }
  KG_UNROLL for (int r = 0; r < ROUNDS; ++r) {
    {
      KG_PHASE("compute");
      FOR_INPUTS(k) if (slot(k) >= 0)
        FOR_LANES(lane) packs[r][k].set_bits(itemsize(k), lane, load_element(k, staged(k, across(r), along + lane)));
      compute(packs[r], p.scalars);
    }
    KG_PHASE("store");
    FOR_OUTPUTS(k) {
      if (slot(k) < 0) store_line(k, line_at(p, k, batch, top + across(r), left + along, COLUMN_AXIS), packs[r][k]);
      else FOR_LANES(lane) store_element(k, staged(k, across(r), along + lane), packs[r][k], lane);
    }
  }
  if (bytes_before(OPERANDS) > bytes_before(INPUTS)) {
    KG_PHASE("store");
    __syncthreads();
    KG_UNROLL for (int r = 0; r < ROUNDS; ++r) FOR_OUTPUTS(k) if (slot(k) >= 0) {
      const Pack column = load_aligned(staged(k, along, across(r)), pack_bytes(k));
      store_line(k, line_at(p, k, batch, top + along, left + across(r), ROW_AXIS), column);
    }
  }
}
