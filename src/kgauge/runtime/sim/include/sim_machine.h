// What a simulated kernel can ask of the machine (machine.cpp and async_copies.cpp).
#pragma once
#include <stdint.h>

struct uint3 { unsigned x, y, z; };
struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
};

// The layout of a tensor map on sim. The fastest axis comes first.
struct KgSimTensorMap { uint64_t magic, pointer, itemsize, rank, extents[2], stride_bytes, box[2]; };

extern "C" {
extern uint3 kg_sim_thread_index, kg_sim_block_index;
extern dim3 kg_sim_block_dim, kg_sim_grid_dim;
extern unsigned char kg_sim_dynamic_shared[];

[[noreturn]] void kg_sim_fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
// Lets the block's other threads run. Whatever a thread may spin on calls this.
void kg_sim_yield();
uint64_t kg_sim_time_ns();
unsigned kg_sim_lane();
// A block-wide barrier. It gives how many threads voted true, and how many took part.
unsigned kg_sim_sync_threads(bool vote, unsigned* voters);
// Waits for the lanes in `mask`, and gives every lane's value. `present` gets those that had not exited.
const uint64_t* kg_sim_exchange(unsigned mask, uint64_t value, unsigned* present);

void kg_sim_barrier_init(void* barrier, unsigned arrivals);
void kg_sim_barrier_arrive(void* barrier, unsigned expected_bytes);
bool kg_sim_barrier_wait(void* barrier, unsigned parity, bool block);
void kg_sim_bulk_copy(void* shared, void* global, unsigned bytes, void* barrier);  // no barrier: a store
void kg_sim_tensor_copy(void* shared, const void* map, int inner, int outer, void* barrier);
void kg_sim_finish_stores();
}
