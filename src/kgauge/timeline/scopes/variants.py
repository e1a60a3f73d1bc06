"""The second build of a kernel, in which scopes record. It has one more parameter: the launch's buffer.

A parameter belongs to one launch. A `__device__` variable would be shared by all streams and all captured graphs.
"""

import re

from kgauge.runtime.compile.diagnostics import SOURCE_NAME
from kgauge.runtime.compile.program import Program, scan_includes

_PARAMETER = "const ::kg::trace::Launch kg_trace_launch"
_COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|(?<![\w])'(?:\\.|[^'\\\n])+'""", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|[^\n])*", re.MULTILINE)
_OPENS_WITHOUT_BUFFER = re.compile(r"\bKG_TRACE_KERNEL\s*\(\s*\)|#\s*define\s+KG_FUSE_SCOPES\b")
_OPENS = re.compile(r"\bKG_TRACE_KERNEL\b")


def _blank(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), text)


def add_parameter(source: str) -> str:
    """`source` with the buffer as the first parameter of each `__global__` function. Lines keep their numbers."""
    code = _blank(_DIRECTIVE, _blank(_COMMENT_OR_LITERAL, source))
    for declaration in reversed(list(re.finditer(r"\b__global__\b", code))):
        if (found := _parameter_list(code, declaration.end())) is None:
            continue
        start, end = found
        if code[start:end].strip() in ("", "void"):
            source = source[:start] + _PARAMETER + "\n" * source.count("\n", start, end) + source[end:]
        else:
            source = f"{source[:start]}{_PARAMETER}, {source[start:]}"
    return source


def _parameter_list(code: str, start: int) -> tuple[int, int] | None:
    """The inside of a declaration's last parentheses. Earlier ones belong to __launch_bounds__ and the like."""
    depth, opened, found = 0, start, None
    for token in re.compile(r"[(){;]").finditer(code, start):
        if token[0] == "(":
            opened, depth = token.end() if depth == 0 else opened, depth + 1
        elif token[0] == ")":
            depth -= 1
            found = (opened, token.start()) if depth == 0 else found
        elif depth == 0:
            break
    return found


def variants_of(program: Program, has_parameters: bool, realtime: bool) -> tuple[tuple[Program, ...], bool]:
    """The builds to try in turn, none if the kernel has no scopes, and whether they should take the buffer."""
    code = "\n".join(_blank(_COMMENT_OR_LITERAL, text) for text in scan_includes(program).texts if "KG_" in text)
    switched_on = (*(pair for pair in program.defines if pair[0] != "KG_TRACE"), ("KG_TRACE", "1"))
    switched_on += (("KG_TRACE_REALTIME", str(int(realtime))),)
    if not _OPENS_WITHOUT_BUFFER.search(code):
        return ((program._replace(defines=switched_on),) if _OPENS.search(code) else ()), False

    def variant(preamble: str, source: str) -> Program:
        text = f'#include <kgauge/scope.cuh>\n{preamble}\n#line 1 "{SOURCE_NAME}"\n{source}'
        return program._replace(source=text, defines=(*switched_on, ("KG_TRACE_ADDS_PARAMETER", "1")), describe=True)

    # A kernel that a header or a macro declares is out of the rewrite's reach, but not out of the preprocessor's.
    name = program.name.partition("<")[0].rpartition(":")[2]
    macro = f"#define {name}(...) {name}({_PARAMETER}{', __VA_ARGS__' if has_parameters else ''})"
    rewritten = add_parameter(program.source)
    by_rewrite = (variant("", rewritten),) if rewritten != program.source else ()
    return (*by_rewrite, variant(macro, program.source)), True
