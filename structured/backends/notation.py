"""Renders a `Regex` in the libraries' own notations. Every character set is spelt out, so no dialect is relied on."""

import functools
import re
from collections.abc import Callable

from surefoot.structured.regex.regex import Regex

_MAX_REPEATS = 1 << 30  # the libraries count in 32 bits
_SHORT_QUANTIFIERS = {(0, 1): "?", (0, None): "*", (1, None): "+"}

RenderLeaf = Callable[[Regex], str | None]
"""Renders what is particular to one notation, or returns None to leave the expression to `render`."""


def render(regex: Regex, render_leaf: RenderLeaf, space: str = " ", open_group: str = "(") -> str:
    """Renders the operators, which look alike in every notation, and asks `render_leaf` for the rest."""
    leaf = render_leaf(regex)
    if leaf is not None:
        return leaf
    parts = [render(part, render_leaf, space, open_group) for part in regex.parts]
    if regex.kind == "repeat":
        repeated, min_count, max_count = regex.args
        is_atom = repeated.kind in ("char_class", "union", "rule_ref")
        operand = parts[0] if is_atom else f"{open_group}{parts[0]})"
        return operand + _quantifier(min_count, max_count)
    if regex.kind == "complement":
        return f"(~({parts[0]}))"
    if regex.kind == "concat":
        return space.join(parts)
    operator = "&" if regex.kind == "intersection" else "|"
    return open_group + f"{space}{operator}{space}".join(parts) + ")"


def render_rust(regex: Regex, render_leaf: RenderLeaf) -> str:
    """Renders in the syntax of Rust's regex crate, which llguidance and outlines-core both read."""
    return render(regex, render_leaf, space="", open_group="(?:")


def rust_leaf(regex: Regex) -> str | None:
    """Renders a character set or a literal text in Rust's syntax."""
    if regex.kind == "char_class":
        return _rust_class(regex)
    if regex.kind == "literal":
        return _rust_escape(regex.args[0])
    return None


def _quantifier(min_count: int, max_count: int | None) -> str:
    if max_count is not None:
        max_count = min(max_count, _MAX_REPEATS)
    return _SHORT_QUANTIFIERS.get((min_count, max_count), f"{{{min_count},{max_count or ''}}}")


@functools.lru_cache(256)
def _rust_class(regex: Regex) -> str:
    return "[" + "".join(_rust_range(low, high) for low, high in regex.args) + "]"


def _rust_range(low: int, high: int) -> str:
    first = _rust_escape(chr(low))
    return first if low == high else f"{first}-{_rust_escape(chr(high))}"


def _rust_escape(text: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_ \",:]", lambda match: f"\\x{{{ord(match[0]):x}}}", text)
