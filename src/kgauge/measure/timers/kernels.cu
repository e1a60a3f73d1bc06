// The kernels that measuring needs. Each takes one struct of 64-bit words, and every wait has a time-out.
#include <kgauge/ptx.cuh>

typedef unsigned long long Word;

struct Target { Word* slot; };
struct Duration { Word ns; };
struct Gate { volatile Word* opened; volatile Word* timed_out; Word ticket, timeout_ns; };
struct Region { uint4* start; Word count; };
struct Exchange { volatile Word* ping; volatile Word* pong; Word rounds, timeout_ns; };

static __device__ void spin(Word ns) {
  const Word start = kg::global_time_ns();
  while (kg::global_time_ns() - start < ns) {}
}

extern "C" __global__ void kg_timer_stamp(Target target) { *target.slot = kg::global_time_ns(); }

extern "C" __global__ void kg_timer_empty(Duration) {}

// Tells CUPTI's records of one sample from those of the next.
extern "C" __global__ void kg_timer_mark(Duration) {}

extern "C" __global__ void kg_timer_delay(Duration duration) { spin(duration.ns); }

// Work of a known length, to test the timers with.
extern "C" __global__ void kg_spin(Duration duration) { spin(duration.ns); }

extern "C" __global__ void kg_timer_gate(Gate gate) {
  const Word start = kg::global_time_ns();
  while (*gate.opened < gate.ticket) {
    if (kg::global_time_ns() - start > gate.timeout_ns) {
      *gate.timed_out = gate.ticket;
      __threadfence_system();
      return;
    }
  }
  // The host opens the gate right after its last launch, which the GPU has yet to fetch.
  spin(15000);
}

extern "C" __global__ void kg_timer_flush_write(Region region) {
  const Word step = (Word)gridDim.x * blockDim.x;
  for (Word i = (Word)blockIdx.x * blockDim.x + threadIdx.x; i < region.count; i += step) {
    const unsigned varied = (unsigned)i * 2654435761u;
    region.start[i] = uint4{varied, ~varied, varied, ~varied};
  }
}

// Evicts the lines that writing left dirty, so that the timed kernel does not pay for them.
extern "C" __global__ void kg_timer_flush_read(Region region) {
  const Word step = (Word)gridDim.x * blockDim.x;
  unsigned seen = 0;
  for (Word i = (Word)blockIdx.x * blockDim.x + threadIdx.x; i < region.count; i += step) {
    const uint4 value = region.start[i];
    seen |= value.x | value.y | value.z | value.w;
  }
  if (seen) region.start->x = seen;  // the region holds zeros, which the compiler cannot know
}

// The smallest step of the clock, which differs by card.
extern "C" __global__ void kg_timer_step(Target target) {
  Word smallest = ~0ull, before = kg::global_time_ns();
  for (int reads = 0, steps = 0; steps < 32 && reads < 1000000; ++reads) {
    const Word now = kg::global_time_ns();
    if (now == before) continue;
    if (now - before < smallest) smallest = now - before;
    before = now;
    ++steps;
  }
  *target.slot = smallest;
}

// Answers ping number n with the time, in pong[n - 1].
extern "C" __global__ void kg_timer_pong(Exchange exchange) {
  const Word start = kg::global_time_ns();
  for (Word round = 1; round <= exchange.rounds; ++round) {
    while (*exchange.ping < round)
      if (kg::global_time_ns() - start > exchange.timeout_ns) return;
    exchange.pong[round - 1] = kg::global_time_ns();
    __threadfence_system();
  }
}
