"""The C callbacks, fed with records that CUPTI's own headers lay out."""

import ctypes

import pytest

import kgauge as kg
from kgauge.cupti import activity, activity_rows, holder, library
from kgauge.runtime.compile import native
from kgauge.timeline.analysis.losses import activity_notes

RECORDS = """
#include <cupti_activity.h>
#if CUPTI_API_VERSION >= 130000
typedef CUpti_ActivityKernel10 Kernel; typedef CUpti_ActivityMemcpy6 Copy;
#else
typedef CUpti_ActivityKernel9 Kernel; typedef CUpti_ActivityMemcpy5 Copy;
#endif
typedef union { Kernel kernel; Copy copy; CUpti_ActivityAPI call; } Record;

size_t fill(Record* r) {
  r[0].kernel = (Kernel){.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, .start = 300, .end = 400, .streamId = 7,
      .correlationId = 5, .graphId = 2, .name = "_Z5scaleIfEvPT_", .gridX = 4, .gridY = 3, .gridZ = 1, .blockX = 64,
      .registersPerThread = 40, .staticSharedMemory = 16, .dynamicSharedMemory = 1024};
  r[1].kernel = (Kernel){.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, .name = "never_timed"};
  r[2].copy = (Copy){.kind = CUPTI_ACTIVITY_KIND_MEMCPY, .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOH, .bytes = 99,
      .start = 500, .end = 600};
  r[3].call = (CUpti_ActivityAPI){.kind = CUPTI_ACTIVITY_KIND_RUNTIME, .cbid = 211, .start = 100, .end = 200,
      .threadId = 42, .correlationId = 5};
  return 4 * sizeof(Record);
}
CUptiResult next(Record* buffer, size_t used, Record** record) {
  *record = *record ? *record + 1 : buffer;
  return *record < buffer + used / sizeof(Record) ? CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
}
"""


def test_records_become_columns_and_untimed_or_dropped_ones_are_counted():
    flags = [f"-I{path}" for path in library.include_dirs()]
    cupti = native.load_library(native.build_library(native.host_compiler("c", "This test"), "c", RECORDS, flags))
    ours, buffer, size = activity.callbacks(), ctypes.c_void_p(), ctypes.c_size_t()
    ours.kg_bind(cupti.next)
    try:
        ours.kg_buffer_requested(ctypes.byref(buffer), ctypes.byref(size), ctypes.byref(ctypes.c_size_t()))
        for delivered in (buffer, ctypes.create_string_buffer(4096)):  # the second is another client's
            ours.kg_buffer_completed(None, 0, delivered, size, ctypes.c_size_t(cupti.fill(delivered)))
    finally:
        ours.kg_bind(library.load().cuptiActivityGetNextRecord)
    found = activity.collect(dropped=3)
    assert found.names == ["cudaLaunchKernel", "void scale<float>(float*)", "Memcpy DtoH"]
    assert (found["start_ns"].tolist(), found["thread"][0], found["nbytes"][2]) == ([100, 300, 500], 42, 99)
    (kernel,) = found.kernels().rows
    assert [kernel[name] for name in ("stream", "correlation", "graph", "registers", "shared_bytes")] == [
        7,
        5,
        2,
        40,
        1040,
    ]
    assert (kernel["grid"].tolist(), kernel["block"][0]) == ([4, 3, 1], 64)
    assert [note.split()[0] for note in activity_notes(found)] == ["3", "1"]
    assert (len(activity.collect()), ours.kg_forget_lent()) == (0, 0)


def test_only_a_buffer_that_was_lent_before_a_flush_counts_as_taken():
    ours, size = activity.callbacks(), ctypes.c_size_t()
    before, during = ctypes.c_void_p(), ctypes.c_void_p()
    ours.kg_buffer_requested(ctypes.byref(before), ctypes.byref(size), ctypes.byref(ctypes.c_size_t()))
    ours.kg_recall_lent()
    ours.kg_buffer_requested(ctypes.byref(during), ctypes.byref(size), ctypes.byref(ctypes.c_size_t()))
    assert ours.kg_forget_lent() == 1
    ours.kg_recall_lent()
    ours.kg_buffer_completed(None, 0, during, size, ctypes.c_size_t(0))
    assert ours.kg_forget_lent() == 0


@pytest.mark.parametrize("symbol", ["cudaLaunchKernel_ptsz_v7000", "__cudaLaunchKernel_v13000"])
def test_calls_have_the_names_that_users_write(symbol):
    assert activity_rows.call_name(symbol) == "cudaLaunchKernel"


@pytest.mark.parametrize("symbol", ["f", "i", "_Znot mangled"])
def test_a_name_that_is_not_mangled_stays_as_it_is(symbol):
    assert activity_rows.demangle(symbol) == symbol


def test_a_second_taker_is_refused_until_the_first_lets_go():
    with pytest.raises(kg.CuptiError, match=r"second cannot .* while first"), holder.hold("activity", "first"):
        with holder.hold("profiler", "another facility"):
            pass
        holder.acquire("activity", "second")
    assert holder.holder_of("activity") is None


def test_a_running_torch_profiler_holds_everything():
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert holder.holder_of("activity") == holder.holder_of("profiler") == "torch.profiler"
    assert holder.holder_of("activity") is None
