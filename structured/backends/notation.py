"""Writes expressions in the libraries' own notations. Every character set is spelt out, so no dialect is relied on."""

import re
from collections.abc import Callable

from surefoot.structured.regex.regex import Regex

_LONGEST = 1 << 30  # the libraries count in 32 bits


def written(regex: Regex, leaf: Callable[[Regex], str | None], gap: str = " ", group: str = "(") -> str:
    """Sequences, choices and repeats look alike in every notation. `leaf` writes the rest, or gives None."""
    if (own := leaf(regex)) is not None:
        return own
    parts = [written(part, leaf, gap, group) for part in regex.parts]
    if regex.op == "repeat":
        _, least, most = regex.args
        most = most and min(most, _LONGEST)
        times = {(0, 1): "?", (0, None): "*", (1, None): "+"}.get((least, most), f"{{{least},{most or ''}}}")
        is_one_piece = regex.parts[0].op in ("chars", "either", "name")
        return parts[0] + times if is_one_piece else f"{group}{parts[0]}){times}"
    if regex.op == "not":
        return f"(~({parts[0]}))"
    return gap.join(parts) if regex.op == "seq" else group + f"{gap}{'|&'[regex.op == 'both']}{gap}".join(parts) + ")"


def _escaped(text: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_ \",:]", lambda match: f"\\x{{{ord(match[0]):x}}}", text)


def rust_leaf(regex: Regex) -> str | None:
    """For Rust's regex syntax, which llguidance and outlines-core both read."""
    if regex.op == "chars":
        return "[" + "".join("-".join(_escaped(chr(end)) for end in dict.fromkeys(span)) for span in regex.args) + "]"
    return _escaped(regex.args[0]) if regex.op == "text" else None
