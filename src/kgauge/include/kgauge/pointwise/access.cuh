// How a fused kernel finds, loads and stores its operands. Generated code defines these before including this:
//   Index, RANK, VECTOR, INPUTS, OUTPUTS, INDEXES, KG_MAPS, KG_PDL, Scalars, Tiling, compute(),
//   and for operand k: itemsize(k), access_of(k), source_of(k), indexes_of(k) and outside_of(k).
// Inputs come first, then outputs, then indexes. Every loop over operands is unrolled, so k is a constant wherever it
// is used. A kernel of several parts includes this once in each part's namespace.

constexpr int OPERANDS = INPUTS + OUTPUTS, ADDRESSED = OPERANDS + INDEXES;

struct Params {
#if KG_MAPS
  kg::TensorMap maps[KG_MAPS];
#endif
  char* pointers[ADDRESSED];
  Scalars scalars;
  Index count;
  Divisor extents[RANK];  // from the slowest axis to the fastest
  Index strides[ADDRESSED][RANK];
  Index gathers[INDEXES ? INDEXES * (1 + INPUTS) : 1];  // for each index: its limit, then its stride in each input
  Tiling tiling;
};

#define FOR_INPUTS(k) KG_UNROLL for (int k = 0; k < INPUTS; ++k)
#define FOR_OUTPUTS(k) KG_UNROLL for (int k = INPUTS; k < OPERANDS; ++k)
#define FOR_LANES(lane) KG_UNROLL for (int lane = 0; lane < VECTOR; ++lane)

KG_INLINE constexpr int pack_bytes(int k) { return VECTOR * itemsize(k); }
KG_INLINE char* address(const Params& p, int k, Index offset) { return p.pointers[k] + (long long)offset * itemsize(k); }
// One element is read where it lies, even in a host array that starts on no element's boundary.
KG_INLINE int misalignment(int k, const char* at) { return VECTOR == 1 ? 0 : (unsigned)(u64)at % pack_bytes(k); }

KG_INLINE Pack load_aligned(const char* at, int bytes) {
  if (bytes == 16) { const uint4 v = *(const uint4*)at; return {{v.x, v.y, v.z, v.w}}; }
  if (bytes == 8) { const uint2 v = *(const uint2*)at; return {{v.x, v.y}}; }
  return {{bytes == 4 ? *(const unsigned*)at : bytes == 2 ? *(const unsigned short*)at : *(const unsigned char*)at}};
}
KG_INLINE void store_aligned(char* at, int bytes, const Pack& pack) {
  if (bytes == 16) *(uint4*)at = make_uint4(pack.word[0], pack.word[1], pack.word[2], pack.word[3]);
  else if (bytes == 8) *(uint2*)at = make_uint2(pack.word[0], pack.word[1]);
  else if (bytes == 4) *(unsigned*)at = pack.word[0];
  else if (bytes == 2) *(unsigned short*)at = pack.word[0];
  else *at = pack.word[0];
}
KG_INLINE u64 load_element(int k, const char* at) { return load_aligned(at, itemsize(k)).bits(itemsize(k), 0); }
KG_INLINE void store_element(int k, char* at, const Pack& pack, int lane) {
  const u64 bits = pack.bits(itemsize(k), lane);
  store_aligned(at, itemsize(k), {{(unsigned)bits, (unsigned)(bits >> 32)}});
}

// Where operand k's strides put element i of the first `axes` axes.
KG_INLINE Index strided_offset(const Params& p, int k, Index i, int axes) {
  if (axes == RANK && (access_of(k) == FLAT || access_of(k) == SHIFTED)) return i;
  Index offset = 0;
  KG_UNROLL for (int axis = axes - 1; axis > 0; --axis) {
    const Index slower = p.extents[axis].quotient(i);
    offset += (i - slower * p.extents[axis].value) * p.strides[k][axis];
    i = slower;
  }
  return axes ? offset + i * p.strides[k][0] : 0;
}

// The same, moved by the operand's indexes. One that is out of range ends the kernel, as it does in torch.
KG_INLINE Index offset_of(const Params& p, int k, Index i, int axes = RANK) {
  Index offset = strided_offset(p, k, i, axes);
  KG_UNROLL for (int j = 0; j < INDEXES; ++j) if (indexes_of(k) >> j & 1) {
    const int which = OPERANDS + j, unused_bits = 64 - 8 * itemsize(which);
    const u64 bits = load_element(which, address(p, which, strided_offset(p, which, i, RANK)));
    const Index limit = p.gathers[j * (1 + INPUTS)];
    long long index = (long long)(bits << unused_bits) >> unused_bits;
    if (outside_of(which) == WRAPS && index < 0) index += limit;
    if (outside_of(which) == CLAMPS) index = max(min(index, limit - 1ll), 0ll);
    const bool index_is_in_range = (u64)index < (u64)limit;
    assert(index_is_in_range);
    offset += (Index)index * p.gathers[j * (1 + INPUTS) + 1 + k];
  }
  return offset;
}

// An aligned run of input k's elements. Those of an iota and of random bits are computed from their addresses.
KG_INLINE Pack read(const Params& p, int k, const char* at, int bytes) {
  if (source_of(k) == MEMORY) return load_aligned(at, bytes);
  Pack pack = {};
  if (source_of(k) != RANDOM) {
    const long long first = ((long long)at - (1ll << 47)) / itemsize(k);
    KG_UNROLL for (int lane = 0; lane < bytes / itemsize(k); ++lane) pack.set_bits(itemsize(k), lane, first + lane);
    return pack;
  }
  if constexpr (INDEXES > 0) pack = kg::philox(*(const u64*)p.pointers[ADDRESSED - 1], (u64)at / 16);
  if (bytes <= 8 && (u64)at & 8) pack = {{pack.word[2], pack.word[3]}};
  if (bytes == 4 && (u64)at & 4) pack = {{pack.word[1]}};
  return pack;
}
KG_INLINE u64 read_element(const Params& p, int k, const char* at) { return read(p, k, at, itemsize(k)).bits(itemsize(k), 0); }

// A whole, aligned pack.
KG_INLINE Pack read_pack(const Params& p, int k, const char* at) {
  if (access_of(k) != REPEATED) return read(p, k, at, access_of(k) == UNIFORM ? itemsize(k) : pack_bytes(k));
  const u64 bits = read_element(p, k, at);
  Pack pack = {};
  FOR_LANES(lane) pack.set_bits(itemsize(k), lane, bits);
  return pack;
}

// A pack on its way in. One that straddles an alignment boundary comes as the two aligned packs around it.
// They are joined only once every operand's loads are in flight.
struct Fetched {
  Pack low, high;
  int shift;  // in bytes

  KG_INLINE Pack join(int k) const {
    if (VECTOR == 1 || (access_of(k) != SHIFTED && access_of(k) != ROWS) || !shift) return low;
    const int words = pack_bytes(k) / 4;
    if (!words) return {{(low.word[0] | high.word[0] << 16) >> 8 * shift}};
    unsigned all[8] = {};
    KG_UNROLL for (int i = 0; i < words; ++i) all[i] = low.word[i], all[words + i] = high.word[i];
    // Registers cannot be indexed at run time, so move by one bit of the shift at a time.
    KG_UNROLL for (int i = 0; i < 6; ++i) all[i] = words == 4 && shift & 8 ? all[i + 2] : all[i];
    KG_UNROLL for (int i = 0; i < 5; ++i) all[i] = words >= 2 && shift & 4 ? all[i + 1] : all[i];
    Pack pack = {};
    KG_UNROLL for (int i = 0; i < words; ++i) pack.word[i] = __funnelshift_r(all[i], all[i + 1], 8 * shift);
    return pack;
  }
};

// How element i lies in its run of neighbours in memory: how many are before it, and how many from it on.
struct Run { Index before, left; };
KG_INLINE Run run_at(const Params& p, int k, Index i) {
  if (RANK == 1 || access_of(k) == FLAT || access_of(k) == SHIFTED) return {i, p.count - i};
  const Divisor& row = p.extents[RANK - 1];
  const Index column = i - row.quotient(i) * row.value;
  return {column, row.value - column};
}

// Elements i to i + lanes of input k. The lanes past those repeat the last one.
KG_INLINE Fetched fetch(const Params& p, int k, Index i, int lanes) {
  const char* at = address(p, k, offset_of(p, k, i));
  const Run run = run_at(p, k, i);
  const int shift = access_of(k) == FLAT ? (unsigned)i % VECTOR * itemsize(k) : misalignment(k, at);
  Fetched fetched = {};
  const bool in_one_run = access_of(k) != SCATTERED && lanes == VECTOR && run.left >= VECTOR;
  if (access_of(k) == UNIFORM || (in_one_run && (access_of(k) == REPEATED || !shift))) {
    fetched.low = read_pack(p, k, at);
  } else if (in_one_run && access_of(k) != FLAT && run.before >= VECTOR && run.left >= 2 * VECTOR) {
    fetched = {read_pack(p, k, at - shift), read_pack(p, k, at - shift + pack_bytes(k)), shift};
  } else {
    FOR_LANES(lane) {
      const Index offset = offset_of(p, k, i + min(lane, lanes - 1));
      fetched.low.set_bits(itemsize(k), lane, read_element(p, k, address(p, k, offset)));
    }
  }
  return fetched;
}

KG_INLINE void store(const Params& p, int k, Index i, int lanes, const Pack& pack) {
  char* at = address(p, k, offset_of(p, k, i));
  const bool aligned = access_of(k) == FLAT ? (unsigned)i % VECTOR == 0 : !misalignment(k, at);
  if (access_of(k) != SCATTERED && lanes == VECTOR && run_at(p, k, i).left >= VECTOR && aligned) {
    store_aligned(at, pack_bytes(k), pack);
  } else {
    FOR_LANES(lane) if (lane < lanes) store_element(k, address(p, k, offset_of(p, k, i + lane)), pack, lane);
  }
}

KG_INLINE int lanes_within(Index left) { return left < VECTOR ? (int)left : VECTOR; }

// Lets the next kernel of the stream start up early, and waits for the one before. No global access may come first.
// Small kernels wait first: otherwise a whole queue of them would start, and crowd the SMs unevenly.
KG_INLINE void follow_previous_kernel(bool waits_first = false) {
#if KG_PDL
  if (!waits_first) kg::launch_dependents();
  kg::wait_for_dependencies();
  if (waits_first) kg::launch_dependents();
#endif
}

// While the kernel before still runs. A gather must wait, since its place depends on what that one writes.
KG_INLINE void prefetch(const Params& p, int k, Index i) {
  if (KG_PDL && source_of(k) == MEMORY && !indexes_of(k)) kg::prefetch_to_l2(address(p, k, offset_of(p, k, i)));
}
