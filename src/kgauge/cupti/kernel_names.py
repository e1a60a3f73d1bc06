"""Kernels' names without their signatures."""

import re

from kgauge.display.table import clipped


def bare_name(signature: str) -> str:
    """A kernel's name alone: "ns::scale<float>" for "void ns::scale<float>(float*, int)"."""
    text = signature.removeprefix("void ").replace("(anonymous namespace)::", "")
    depth = 0
    for match in reversed(list(re.finditer(r"[()]", text)) if text.endswith(")") else []):
        depth += 1 if match[0] == ")" else -1
        if depth == 0:
            return text[: match.start()] or text
    return text


def short_name(signature: str, limit: int = 60) -> str:
    """For a table: with no more template arguments than fit."""
    return clipped(bare_name(signature).replace("at::native::", ""), limit)
