// A team of MEMBERS threads takes an item: one row, or with ACROSS one pack of columns. A member holds PACKS of the
// item's packs at a time. Unless the kernel LOOPS, that is all of them, and every stage works on the same registers.
//   CLUSTER, SPLIT  several blocks share an item. A cluster completes its totals; split blocks each write their share.
//   OVER_ROWS       a block takes one row after another, and keeps partial totals for its columns.
//   SMALL           the kernel's time is that of its start and of one trip to memory.
#define FOR_PACKS(u) KG_UNROLL for (int u = 0; u < PACKS; ++u)

// Elements i to i + lanes. Past an item's end, and past the last item, a spot repeats elements that exist. So loads need
// no test, and a team without an item of its own computes nothing that could fail a check.
struct Spot {
  Index i;
  int lanes;
  bool counts, is_own;  // whether it lies within its item; and whether that item exists, too
};

KG_INLINE Spot spot_of(const Params& p, Index item, Index position) {
  const Index length = p.tiling.length, count = p.tiling.count;
  const bool counts = position < p.tiling.positions;
  position = min(position, p.tiling.positions - 1);
  if constexpr (ACROSS) {
    const bool exists = item * VECTOR < count;
    const Index column = exists ? item * VECTOR : 0;
    return {position * count + column, RAGGED ? lanes_within(count - column) : VECTOR, counts, counts && exists};
  } else {
    const Index row = min(item, count - 1) * length;
    Index start = position * VECTOR;
    if constexpr (!RAGGED) return {row + start, VECTOR, counts, counts && item < count};
    if constexpr (PEELED >= 0) start -= misalignment(PEELED, address(p, PEELED, offset_of(p, PEELED, row))) / itemsize(PEELED);
    if (!counts || start >= length) return {row, lanes_within(length), false, false};
    const Index first = max(start, (Index)0);
    return {row + first, (int)(min(start + VECTOR, length) - first), true, item < count};
  }
}

// `if constexpr` stands wherever it can, since NVRTC takes long over code that it will drop only later.
KG_INLINE constexpr bool is_whole(int k) { return !RAGGED || access_of(k) == UNIFORM; }

// Of each input that is loaded at this moment: BEGIN, ROW_BEGIN, or a stage.
constexpr int BEGIN = -1, ROW_BEGIN = -2;
KG_INLINE constexpr bool is_loaded(int k, int moment) {
  if (level_of(k) == ROW) return moment == ROW_BEGIN;
  // Weights are in the cache, and would only take up registers until their stage.
  if (!LOOPS && (LOADS_AT_ONCE || is_streamed(k))) return moment == BEGIN;
  return moment >= 0 && stages_reading(k) >> moment & 1 && (LOOPS || !(stages_reading(k) & ((1u << moment) - 1)));
}
KG_INLINE constexpr bool has_loads(int moment) {
  bool found = false;
  for (int k = 0; k < INPUTS; ++k) found |= is_loaded(k, moment);
  return found;
}
// Inputs K and up. In a loop, NVRTC would first optimise the body for any input, and past a size give up unrolling it.
// That takes it seconds, and leaves the packs in local memory.
template <int MOMENT, int K = 0> KG_INLINE void request(const Params& p, const Spot& spot, Pack* packs, Fetched* fetched) {
  if constexpr (K < INPUTS) {
    if constexpr (is_loaded(K, MOMENT) && is_whole(K)) packs[K] = read_pack(p, K, address(p, K, offset_of(p, K, spot.i)));
    else if constexpr (is_loaded(K, MOMENT)) fetched[K] = fetch(p, K, spot.i, spot.lanes);
    request<MOMENT, K + 1>(p, spot, packs, fetched);
  }
}
template <int MOMENT, int K = 0> KG_INLINE void receive(Pack* packs, const Fetched* fetched) {
  if constexpr (K < INPUTS) {
    if constexpr (is_loaded(K, MOMENT) && !is_whole(K)) packs[K] = fetched[K].join(K);
    if constexpr (is_loaded(K, MOMENT)) KG_ARRIVED(packs[K]);
    receive<MOMENT, K + 1>(packs, fetched);
  }
}
template <int MOMENT, int COUNT> KG_INLINE void load(const Params& p, const Spot (&spots)[COUNT], Pack (&packs)[COUNT][OPERANDS]) {
  if constexpr (has_loads(MOMENT)) {
    KG_PHASE("load");
    Fetched fetched[COUNT][OPERANDS];
    KG_UNROLL for (int u = 0; u < COUNT; ++u) request<MOMENT>(p, spots[u], packs[u], fetched[u]);
    KG_UNROLL for (int u = 0; u < COUNT; ++u) receive<MOMENT>(packs[u], fetched[u]);
  }
}

KG_INLINE void write(const Params& p, int k, const Spot& spot, const Pack& pack) {
  if (!spot.is_own) return;
  if constexpr (RAGGED) if (!is_whole(k)) return store(p, k, spot.i, spot.lanes, pack);
  store_aligned(address(p, k, offset_of(p, k, spot.i)), access_of(k) == UNIFORM ? itemsize(k) : pack_bytes(k), pack);
}

// A block's share of the totals at a spot. The last loop is not unrolled: NVRTC's time explodes over dozens of addresses.
template <int LANES> KG_INLINE void write_share(const Params& p, int k, const Spot& spot, Index share, const Word (&words)[LANES]) {
  if constexpr (!RAGGED && LANES * sizeof(Word) >= 16) {
    char* at = address(p, k, share * p.tiling.apart + offset_of(p, k, spot.i));
    if (itemsize(k) == sizeof(Word) && p.strides[k][RANK - 1] == 1 && (u64)at % 16 == 0) {
      constexpr int COUNT = 16 / sizeof(Word);
      if (spot.is_own) KG_UNROLL for (int lane = 0; lane < LANES; lane += COUNT) {
        Pack pack;
        KG_UNROLL for (int within = 0; within < COUNT; ++within) pack.set_bits(sizeof(Word), within, words[lane + within]);
        store_aligned(at + lane * sizeof(Word), 16, pack);
      }
      return;
    }
  }
  Word rest[LANES];
  KG_UNROLL for (int lane = 0; lane < LANES; ++lane) rest[lane] = words[lane];
  const int lanes = spot.is_own ? min(spot.lanes, LANES) : 0;
  _Pragma("unroll 1") for (int lane = 0; lane < lanes; ++lane) {
    const u64 word = rest[0];
    const Index offset = share * p.tiling.apart + offset_of(p, k, spot.i + lane);
    store_aligned(address(p, k, offset), itemsize(k), {{(unsigned)word, (unsigned)(word >> 32)}});
    KG_UNROLL for (int next = 1; next < LANES; ++next) rest[next - 1] = rest[next];
  }
}

// What a thread holds of one item.
struct Held {
  Spot head[1], spots[PACKS];
  Pack of_row[1][OPERANDS], packs[PACKS][OPERANDS];

  KG_INLINE void place(const Params& p, Index item, Index position) { FOR_PACKS(u) spots[u] = spot_of(p, item, position + u * MEMBERS); }
  KG_INLINE void begin(const Params& p, Index item, Index position) {
    head[0] = spot_of(p, item, 0);
    place(p, item, position);
    load<BEGIN>(p, spots, packs);
    load<ROW_BEGIN>(p, head, of_row);
  }
};

template <int LANES> KG_INLINE void add_lanes(int j, Word (&words)[LANES], const Word* terms) {
  KG_UNROLL for (int lane = 0; lane < LANES; ++lane) words[lane] = combine(j, words[lane], terms[lane]);
}

struct Member {
  Index item, share, position;
  int member, turn;
  Totals totals;
  Known known;
  Kept kept[PACKS];
  Terms columns[OVER_ROWS ? PACKS : 1];

  static KG_INLINE constexpr bool is_due(int j, int stage) {
    return stage_of_total(j) == stage && level_of_total(j) != GROUP && !(OVER_ROWS && level_of_total(j) == PARTIAL);
  }
  static KG_INLINE constexpr bool has_work(int stage) {
    bool found = stage < LAST;
    for (int k = INPUTS; k < OPERANDS; ++k) found |= level_of(k) != ROW;
    return found;
  }

  template <int STAGE> KG_INLINE void step(const Params& p, Held& held) {
    load<STAGE>(p, held.spots, held.packs);
    FOR_PACKS(u) {
      const Spot& spot = held.spots[u];
      {
        KG_PHASE("compute");
        Terms terms;
        compute<STAGE>(held.packs[u], p.scalars, known, kept[u], terms);
        if constexpr (STAGE < LAST || SPLIT || OVER_ROWS) FOR_TOTALS(j) if ((OVER_ROWS && STAGE == LAST ? spot.is_own : spot.counts) && stage_of_total(j) == STAGE && level_of_total(j) != GROUP) {
          if constexpr (OVER_ROWS && STAGE == LAST) add_lanes(j, columns[u][j], terms[j]);
          else if constexpr (ACROSS) add_lanes(j, totals[j], terms[j]);
          else totals[j][0] = combine(j, totals[j][0], total_of_pack(j, terms[j], RAGGED ? spot.lanes : VECTOR));
        }
      }
      if constexpr (STAGE == LAST) {
        KG_PHASE("store");
        FOR_OUTPUTS(k) if (level_of(k) == ELEMENT || (level_of(k) == GROUP && member % GROUP_LANES == 0)) write(p, k, spot, held.packs[u][k]);
      }
    }
  }

  template <int STAGE> KG_INLINE void run_from(const Params& p, Held& held) {
    const auto due = [](int j) { return is_due(j, STAGE); };
    FOR_TOTALS(j) if (due(j)) KG_UNROLL for (Word& word : totals[j]) word = identity(j);
    prepare<STAGE>(held.of_row[0], p.scalars, totals, known);
    if constexpr (has_work(STAGE) && !LOOPS) step<STAGE>(p, held);
    if constexpr (has_work(STAGE) && LOOPS) {
      const Index stride = (SPLIT ? p.tiling.parts : CLUSTER) * MEMBERS * PACKS;
      _Pragma("unroll 1") for (Index first = position - member; first < p.tiling.positions; first += stride) {
        held.place(p, item, first + member);
        step<STAGE>(p, held);
      }
    }
    if constexpr (STAGE < LAST || (SPLIT && TOTALS > 0)) {
      KG_PHASE("reduce");
      if constexpr (ACROSS) { FOR_TOTALS(j) if (due(j)) total_of_columns<BESIDE>(j, totals[j]); }
      else total_of_neighbours(totals, due, STAGE, share, turn);
    }
    if constexpr (STAGE < LAST) run_from<STAGE + 1>(p, held);
    else finish(p, held);
  }

  KG_INLINE void finish(const Params& p, Held& held) {
    KG_PHASE("store");
    Terms unused;
    prepare<LAST + 1>(held.of_row[0], p.scalars, totals, known);
    compute<LAST + 1>(held.of_row[0], p.scalars, known, kept[0], unused);
    FOR_OUTPUTS(k) if (member == 0) {
      if (level_of(k) == ROW && share == 0) write(p, k, held.head[0], held.of_row[0][k]);
      if constexpr (SPLIT) if (level_of(k) == PARTIAL) write_share(p, k, held.head[0], share, totals[total_written(k)]);
    }
  }
};

#ifdef KERNEL
extern "C" __global__ void __launch_bounds__(THREADS, OVER_ROWS && THREADS <= 256 ? 2 : 0) KERNEL(const __grid_constant__ Params p) {
  const unsigned block = blockIdx.x;
#else
KG_INLINE void run(const Params& p, unsigned block) {  // for a kernel that has other work in its other blocks
#endif
  Member me;
  const int beside = ACROSS ? threadIdx.x % BESIDE : threadIdx.x / MEMBERS;
  me.member = ACROSS ? threadIdx.x / BESIDE : threadIdx.x % MEMBERS;
  me.share = SPLIT ? p.tiling.tiles.quotient(block) : block % CLUSTER;
  me.item = (SPLIT ? block - me.share * p.tiling.tiles.value : (Index)(block / CLUSTER)) * BESIDE + beside;
  me.position = me.share * (MEMBERS * PACKS) + me.member;
  me.turn = 0;
  if constexpr (CLUSTER > 1) join_cluster();
  if constexpr (SMALL && LOADS_AT_ONCE && !LOOPS && CLUSTER == 1) {
    // Many requests for one address would queue, so only the first team asks for what all teams share.
    FOR_INPUTS(k) if (is_streamed(k) || (level_of(k) == ELEMENT && me.item == 0)) prefetch(p, k, spot_of(p, me.item, me.position).i);
  }
  follow_previous_kernel(SMALL);
  KG_FUSED_KERNEL();

  Held held;
  if constexpr (!OVER_ROWS) {
    held.begin(p, me.item, me.position);
    me.run_from<0>(p, held);
  } else {
    FOR_PACKS(u) FOR_TOTALS(j) FOR_LANES(lane) me.columns[u * OVER_ROWS][j][lane] = identity(j);
    const Index stride = p.tiling.parts * BESIDE;
    Held next;
    if (PREFETCH) next.begin(p, me.item, me.position);
    _Pragma("unroll 1") for (; me.item - beside < p.tiling.count; me.item += stride, me.turn ^= 1) {
      if (PREFETCH) held = next;
      (PREFETCH ? next : held).begin(p, me.item + PREFETCH * stride, me.position);
      me.run_from<0>(p, held);
    }
    KG_PHASE("reduce");
    held.place(p, 0, me.position);
    FOR_OUTPUTS(k) if (level_of(k) == PARTIAL) FOR_PACKS(u) {
      auto& words = me.columns[u * OVER_ROWS][total_written(k)];
      total_of_columns<MEMBERS>(total_written(k), words);
      if (beside == 0) write_share(p, k, held.spots[u], block, words);
    }
  }
}
