// The kernels that measuring needs. Each takes one struct of 64-bit words, and every wait has a time-out.
#include <kgauge/ptx.cuh>

typedef unsigned long long Word;

struct Target { Word* slot; };
struct Duration { Word ns; };
struct Fraction { Word numerator, denominator; };
struct Gate { volatile Word* opened; volatile Word* timed_out; Word ticket, timeout_ns; };
struct Region { uint4* start; Word count; };
struct Exchange { volatile Word* ping; volatile Word* pong; Word rounds, timeout_ns; };

static __device__ void spin(Word ns) {
  const Word start = kg::global_time_ns();
  while (kg::global_time_ns() - start < ns) {}
}

// The SM's cycle count as the clock next ticks.
static __device__ Word next_tick() {
  const Word before = kg::global_time_ns();
#pragma unroll 1
  for (int reads = 0; kg::global_time_ns() == before && reads < 100000; ++reads) {}
  return kg::cycle_count();
}

// Ends a fraction of the clock's step after a tick, whatever the SM's clock rate.
static __device__ void reach_phase(Fraction phase) {
  const Word first = next_tick(), second = next_tick();
  // A step in which another process had the GPU would look very long.
  const Word step = second - first < 100000 ? second - first : 100000;
  while ((kg::cycle_count() - second) * phase.denominator < step * phase.numerator) {}
}

extern "C" __global__ void kg_timer_stamp(Target target) { *target.slot = kg::global_time_ns(); }

extern "C" __global__ void kg_timer_empty(Duration) {}

// Tells CUPTI's records of one sample from those of the next.
extern "C" __global__ void kg_timer_mark(Duration) {}

extern "C" __global__ void kg_timer_delay(Duration duration) { spin(duration.ns); }

// Work of a known length, to test the timers with.
extern "C" __global__ void kg_spin(Duration duration) { spin(duration.ns); }

extern "C" __global__ void kg_timer_phase(Fraction phase) { reach_phase(phase); }

// The same as work, whose length can be set more finely than the clock ticks.
extern "C" __global__ void kg_phase(Fraction phase) { reach_phase(phase); }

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
