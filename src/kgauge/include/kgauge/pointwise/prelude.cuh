// What generated code needs before it describes its operands.
#pragma once
#include <kgauge/pointwise/functions.cuh>

using kg::Pack;
using kg::u64;

// The same names as in kgauge.fusion.ir.layout, which says what they mean.
enum Access { FLAT, SHIFTED, ROWS, REPEATED, UNIFORM, SCATTERED };
enum Outside { FAILS, WRAPS, CLAMPS };
enum Level { ELEMENT, GROUP, ROW, PARTIAL };  // as in kgauge.fusion.ir.reductions
enum Source { MEMORY, IOTA, COUNTING, RANDOM };

// Division by a number that is fixed for the launch, as a multiplication. The dividend must not be negative.
template <class Index> struct DivisorOf {
  Index value, magic, shift;

  KG_INLINE Index quotient(Index n) const {
    if (sizeof(Index) == 4) return (__umulhi(n, magic) + (unsigned)n) >> shift;
    return (__umul64hi(n, magic) + (u64)n) >> shift;
  }
};

// With `fuse(scopes=True)` and inside a trace, these mark a kernel's phases.
#ifdef KG_FUSE_SCOPES
#include <kgauge/scope.cuh>
#define KG_FUSED_KERNEL() KG_TRACE_KERNEL()
#define KG_PHASE(name) KG_SCOPE(name)
#else
#define KG_FUSED_KERNEL()
#define KG_PHASE(name)
#endif
// A load holds its warp up only when its value is first used. Using it at once keeps that wait in the "load" scope.
#if defined(KG_FUSE_SCOPES) && defined(KG_TRACE)
#define KG_ARRIVED(pack) kg::await_word((pack).word[0])
#else
#define KG_ARRIVED(pack) (void)0
#endif
