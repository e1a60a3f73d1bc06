import ctypes

import pytest

from kgauge.cupti import library
from kgauge.cupti.profiler_calls import CALLS
from kgauge.errors import CompileError
from kgauge.runtime.compile import native

HEADERS = ("cupti_target", "cupti_profiler_target", "cupti_profiler_host", "cupti_range_profiler")


def compile_claims(claims):
    text = "".join(f"#include <{name}.h>\n" for name in HEADERS) + "".join(f"static_assert({c});\n" for c in claims)
    flags = ["-std=c++17", "-fsyntax-only", *(f"-I{path}" for path in library.include_dirs()), "-x", "c++", "-"]
    native.run_compiler(native.host_compiler("c++", "This test"), flags, text)


def test_every_struct_has_the_layout_of_cuptis_headers():
    # Releases after 13.0 append fields, and CUPTI reads only as many as structSize covers.
    claims, fits = [], "==" if library.version() < 130100 else ">="
    for call in CALLS:
        name = call.__name__
        claims += [f"sizeof({name}) {fits} {ctypes.sizeof(call)}", f"{name}_STRUCT_SIZE {fits} {call().structSize}"]
        claims.append(f"sizeof({call.function_name}(({name}*)0)) == sizeof(int)")
        for field, _ in call._fields_:
            place = getattr(call, field)
            claims += [f"offsetof({name}, {field}) == {place.offset}", f"sizeof({name}::{field}) == {place.size}"]
    assert len(claims) > 100
    compile_claims(claims)


def test_a_wrong_offset_would_be_noticed():
    with pytest.raises(CompileError, match="static assert"):
        compile_claims(["offsetof(CUpti_RangeProfiler_Enable_Params, ctx) == 8"])
