#include <kgauge/ptx.cuh>

extern "C" __global__ void kg_stamp(unsigned long long* slot) { *slot = kg::global_time_ns(); }
