// How the threads of a kernel that reduces combine their totals. The order is fixed, so results repeat exactly.
// Generated code defines these before including this:
//   Word, TOTALS, LAST, THREADS, MEMBERS, CLUSTER, VECTOR, GROUP_LANES, ACROSS, OVER_ROWS,
//   and for total j: identity(j), combine(j, a, b) and stage_of_total(j).

constexpr int BESIDE = THREADS / MEMBERS;  // the teams of a block
constexpr int ROOM = TOTALS ? TOTALS : 1;  // an array cannot be empty
typedef Word Totals[ROOM][ROW_LANES];
typedef Word Terms[ROOM][VECTOR];

#define FOR_TOTALS(j) KG_UNROLL for (int j = 0; j < TOTALS; ++j)

// Of the terms below `lanes`, in pairs. As nested loops, this takes NVRTC a second longer.
template <int FIRST = 0, int COUNT = VECTOR> KG_INLINE Word total_of_pack(int j, const Word* terms, int lanes) {
  if constexpr (COUNT == 1) return FIRST < lanes ? terms[FIRST] : identity(j);
  else return combine(j, total_of_pack<FIRST, COUNT / 2>(j, terms, lanes), total_of_pack<FIRST + COUNT / 2, COUNT / 2>(j, terms, lanes));
}

// Over the threads of a warp that lie multiples of STEP apart within a run of SPAN. Each of them gets the total.
template <int STEP, int SPAN> KG_INLINE Word total_in_warp(int j, Word word) {
  if constexpr (STEP >= SPAN || STEP >= 32) return word;
  else return total_in_warp<2 * STEP, SPAN>(j, combine(j, word, __shfl_xor_sync(~0u, word, STEP)));
}

KG_INLINE Word total_of_group(int j, const Word* terms) { return total_in_warp<1, GROUP_LANES>(j, total_of_pack(j, terms, VECTOR)); }

constexpr int WARPS = (MEMBERS + 31) / 32, SHARES = WARPS * CLUSTER;  // of a team

KG_INLINE Word* shares_of(int j, int turn) {
  __shared__ Word shares[OVER_ROWS ? 2 : 1][ROOM][BESIDE * SHARES];
  return shares[turn][j];
}

// In a cluster, each stage has a barrier that counts the bytes of every warp's totals as they arrive.
KG_INLINE kg::Barrier* arrivals(int stage) {
  __shared__ kg::Barrier barriers[LAST + 1];
  return &barriers[stage];
}
KG_INLINE void join_cluster() {
  if (threadIdx.x == 0) KG_UNROLL for (int stage = 0; stage < LAST; ++stage) {
    int due = 0;
    FOR_TOTALS(j) due += stage_of_total(j) == stage;
    kg::barrier_init(arrivals(stage), 1);
    kg::barrier_arrive_expect(arrivals(stage), due * SHARES * sizeof(Word));
  }
  kg::cluster_arrive();
}

// Over teams of neighbouring threads, for each total that is `due`. A team may span the blocks of a cluster.
// Calls that follow each other without another barrier between them must differ in `turn`.
template <class Due> KG_INLINE void total_of_neighbours(Totals& totals, Due due, int stage, unsigned rank, int turn) {
  FOR_TOTALS(j) if (due(j)) totals[j][0] = total_in_warp<1, MEMBERS>(j, totals[j][0]);
  if constexpr (SHARES > 1) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if constexpr (CLUSTER > 1) {
      if (stage == 0) kg::cluster_wait();
      FOR_TOTALS(j) if (due(j) && lane < CLUSTER) kg::send_to_block(shares_of(j, 0) + rank * WARPS + warp, totals[j][0], arrivals(stage), lane);
      kg::barrier_wait(arrivals(stage), 0);
    } else {
      FOR_TOTALS(j) if (due(j) && lane == 0) shares_of(j, turn)[warp] = totals[j][0];
      __syncthreads();
    }
    FOR_TOTALS(j) if (due(j)) {
      const Word* team = shares_of(j, turn) + warp / WARPS * SHARES;
      constexpr int READERS = SHARES <= 8 ? 1 : SHARES <= 16 ? 16 : 32;  // a few are quicker to read than to shuffle
      Word word = SHARES >= READERS || lane % READERS < SHARES ? team[lane % READERS] : identity(j);
      KG_UNROLL for (int at = READERS; at < SHARES; at += READERS) word = combine(j, word, team[at + lane % READERS]);
      totals[j][0] = total_in_warp<1, READERS>(j, word);
    }
  }
}

// Lane by lane, over the threads of the block that lie multiples of STEP apart.
template <int STEP, int LANES> KG_INLINE void total_of_columns(int j, Word (&words)[LANES]) {
  KG_UNROLL for (int lane = 0; lane < LANES; ++lane) words[lane] = total_in_warp<STEP, 32>(j, words[lane]);
  constexpr int APART = STEP < 32 ? 32 : STEP;
  if constexpr (APART < THREADS) {
    __shared__ Word shares[LANES][THREADS];
    __syncthreads();
    KG_UNROLL for (int lane = 0; lane < LANES; ++lane) shares[lane][threadIdx.x] = words[lane];
    __syncthreads();
    KG_UNROLL for (int lane = 0; lane < LANES; ++lane) {
      const Word* column = &shares[lane][threadIdx.x % APART];
      words[lane] = column[0];
      KG_UNROLL for (int at = APART; at < THREADS; at += APART) words[lane] = combine(j, words[lane], column[at]);
    }
  }
}
