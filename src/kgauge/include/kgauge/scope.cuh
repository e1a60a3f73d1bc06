// Scopes inside a kernel, for kg.trace. Without -DKG_TRACE they compile to nothing. A name is a string literal.
//
//   KG_TRACE_KERNEL();        opens a kg.Kernel: in its outermost block, before any scope
//   KG_TRACE_KERNEL(buffer);  opens a kernel that you build; `buffer` points to a kg.scope_buffer, or is null
//   KG_SCOPE("load");         covers the rest of the C++ scope
//   KG_SCOPE_BEGIN("wait");   ... KG_SCOPE_END("wait");
//   KG_MARK("ready");         an instant
//   KG_WARP_ROLE("producer"); names what this warp does
//
// Lane 0 records for its warp. Nothing here waits for another thread, or uses shared memory.
#pragma once

#if defined(KG_TRACE) && KG_TRACE + 0 && defined(__CUDA_ARCH__)
#include <kgauge/trace/recorder.cuh>

#define KG_TRACE_JOIN_(a, b) a##b
#define KG_TRACE_JOIN(a, b) KG_TRACE_JOIN_(a, b)
// The first character says what kind of name it is.
#define KG_TRACE_ID(text) ::kg::trace::Interned<::kg::trace::hash(text)>::id

#define KG_TRACE_KERNEL(...) const ::kg::trace::Kernel kg_trace_kernel{::kg::trace::Source{kg_trace_launch}(__VA_ARGS__)}
#define KG_SCOPE(name) const ::kg::trace::Scope<KG_TRACE_ID("s" name)> KG_TRACE_JOIN(kg_scope_, __COUNTER__)("s" name)
#define KG_SCOPE_BEGIN(name) ::kg::trace::begin<KG_TRACE_ID("s" name)>("s" name)
#define KG_SCOPE_END(name) ::kg::trace::end<KG_TRACE_ID("s" name)>()
#define KG_MARK(name) ::kg::trace::mark<KG_TRACE_ID("m" name)>("m" name)
#define KG_WARP_ROLE(name) ::kg::trace::role<KG_TRACE_ID("r" name)>("r" name)

#else

#define KG_TRACE_KERNEL(...) ((void)0)
#define KG_SCOPE(name) ((void)0)
#define KG_SCOPE_BEGIN(name) ((void)0)
#define KG_SCOPE_END(name) ((void)0)
#define KG_MARK(name) ((void)0)
#define KG_WARP_ROLE(name) ((void)0)

#endif
