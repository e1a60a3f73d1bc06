// The same work on many arrays. Each block finds out which of them it belongs to.
struct Item {
  char* pointers[ADDRESSED];
  long long count;
};
struct Table {
  Params shared;
  Item items[ITEMS];
  unsigned first_blocks[ITEMS];  // past the last item, the largest number there is
};

extern "C" __global__ void __launch_bounds__(THREADS) FOREACH(const __grid_constant__ Table table) {
  int item = 0;
  KG_UNROLL for (int step = 128; step; step /= 2)
    if (step < ITEMS && item + step < ITEMS && table.first_blocks[item + step] <= blockIdx.x) item += step;
  Params p = table.shared;
  KG_UNROLL for (int k = 0; k < ADDRESSED; ++k) p.pointers[k] = table.items[item].pointers[k];
  p.count = p.tiling.aligned_count = table.items[item].count;
  run(p, blockIdx.x - table.first_blocks[item]);
}
