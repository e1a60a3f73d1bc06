import ctypes

import pytest

from kgauge.cupti import capture, library, pc_sampling, pm_sampling, sass_metrics
from kgauge.cupti.profiler_calls import CALLS, PmSetConfig
from kgauge.errors import CompileError
from kgauge.runtime.compile import native

HEADERS = ("cupti_target", "cupti_profiler_target", "cupti_profiler_host", "cupti_range_profiler", "cupti_pmsampling")


SOURCE_HEADERS = ("cupti_pcsampling", "cupti_sass_metrics")
# PC sampling's structs are named and sized in a way of their own.
PC_SAMPLING = {
    **{call: f"CUpti_PCSampling{call.function_name[15:]}Params" for call in CALLS if "PCSampling" in call.__name__},
    pc_sampling.Configure: "CUpti_PCSamplingConfigurationInfoParams",
    pc_sampling.PCData: "CUpti_PCSamplingPCData",
    pc_sampling.SamplingData: "CUpti_PCSamplingData",
    pc_sampling.ConfigurationInfo: "CUpti_PCSamplingConfigurationInfo",
    capture.GetCubinCrcParams: "CUpti_GetCubinCrcParams",
}
SASS_METRICS = {
    sass_metrics.MetricDetails: "CUpti_SassMetrics_MetricDetails",
    sass_metrics.SassConfig: "CUpti_SassMetrics_Config",
    sass_metrics.SassData: "CUpti_SassMetrics_Data",
}


def compile_claims(claims):
    text = "".join(f"#include <{name}.h>\n" for name in HEADERS + SOURCE_HEADERS) + "".join(
        f"static_assert({c});\n" for c in claims
    )
    flags = ["-std=c++17", "-fsyntax-only", *(f"-I{path}" for path in library.include_dirs()), "-x", "c++", "-"]
    native.run_compiler(native.host_compiler("c++", "This test"), flags, text)


def test_every_struct_has_the_layout_of_cuptis_headers():
    # Releases after 13.0 append fields, and CUPTI reads only as many as structSize covers.
    claims, fits = [], "==" if library.version() < 130100 else ">="
    for call, name in ({call: call.__name__ for call in CALLS} | PC_SAMPLING | SASS_METRICS).items():
        if call is PmSetConfig and library.version() < pm_sampling.FIRST_VERSION:  # it is never called there
            continue
        claims.append(f"sizeof({name}) {fits} {ctypes.sizeof(call)}")
        if call in CALLS:
            size = sass_metrics.FLUSH_STRUCT_SIZE if call is sass_metrics.FlushData else call().structSize
            claims.append(f"{name}{'Size' if call in PC_SAMPLING else '_STRUCT_SIZE'} {fits} {size}")
            claims.append(f"sizeof({call.function_name}(({name}*)0)) == sizeof(int)")
        for field, *_ in call._fields_[call in PC_SAMPLING :]:
            place = getattr(call, field)
            claims += [f"offsetof({name}, {field}) == {place.offset}", f"sizeof({name}::{field}) == {place.size}"]
    assert len(claims) > 100
    compile_claims(claims)


def test_a_wrong_offset_would_be_noticed():
    with pytest.raises(CompileError, match="static assert"):
        compile_claims(["offsetof(CUpti_RangeProfiler_Enable_Params, ctx) == 8"])
