"""Kernels' names without their signatures."""

import re
from collections import defaultdict
from collections.abc import Sequence

from kgauge.display.table import clipped

_NAMESPACES, _CALL_OPERATOR = re.compile(r"\w+::"), re.compile(r"::(?=operator\(\)|\{lambda)")
# What torch's templates repeat in every kernel.
_PLUMBING = re.compile(
    r"array|char|unsigned|const|void|true|false|lambda|operator|\d+u?l+|\d+u|TensorIterator(Base)?|\w*OffsetCalculator"
    r"|(Load|Store)With(out)?Cast|gpu_kernel_impl\w*|[AB]UnaryFunctor|BinaryFunctor|ReduceOp|func_wrapper_t|Scalar"
    r"|TensorListMetadata|TensorListScalarListMetadata"
)
_TYPES = re.compile(r"float|double|bool|int|long|short|Half|BFloat16|__half|__nv_bfloat16|Float8_\w+")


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
    """For a table: whole if it fits, and else with only the template arguments that say what it does."""
    whole = bare_name(signature).replace("at::native::", "")
    if len(whole) <= limit:
        return whole
    name, words = _words(whole)
    return _fitted(name, [word for word in words if not word.isdigit()], limit)


def short_names(signatures: Sequence[str], limit: int = 60) -> list[str]:
    """The same for several. Those that would read alike get the arguments that tell them apart, or else a number."""
    alike: dict[str, list[str]] = defaultdict(list)
    for signature in dict.fromkeys(signatures):
        alike[short_name(signature, limit)].append(signature)
    names: dict[str, str] = {}
    for short, ours in alike.items():
        words = [re.findall(r"\w+", signature) for signature in ours]
        for number, (signature, own) in enumerate(zip(ours, words, strict=True), 1):
            telling = dict.fromkeys(word for word in own if not all(word in other for other in words))
            name = f"{short} ({clipped(', '.join(telling), limit // 3)})" if telling else short
            names[signature] = f"{short} #{number}" if name in names.values() else name
    return [names[signature] for signature in signatures]


def _words(whole: str) -> tuple[str, list[str]]:
    name, _, arguments = _NAMESPACES.sub("", _CALL_OPERATOR.sub(" ", whole)).partition("<")
    words = [word for word in dict.fromkeys(re.findall(r"\w+", arguments)) if not _PLUMBING.fullmatch(word)]
    return name, sorted(words, key=lambda word: bool(_TYPES.fullmatch(word)))


def _fitted(name: str, words: Sequence[str], limit: int) -> str:
    if not words:
        return clipped(name, limit)
    name, kept = name.removesuffix("_kernel"), 1
    while kept < len(words) and len(f"{name}<{', '.join(words[: kept + 1])}>") <= limit:
        kept += 1
    return clipped(f"{name}<{', '.join(words[:kept])}>", limit)
