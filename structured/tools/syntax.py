"""The fixed text of tool calls: a model's format, and the call prefixes that it gives for one request's tools."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from surefoot.structured.constraint import ConstraintKind

_LEADING_WHITESPACE = (" ", "\n", "\n\n")


class CallFormat(NamedTuple):
    """How a model writes calls: `opening` NAME `middle` ARGUMENTS (`separator` NAME `middle` ARGUMENTS)* `closing`."""

    opening: str
    middle: str
    closing: str
    separator: str | None  # None if the model makes one call at a time
    trigger: str | None  # the start of `opening`, if that is a tag that ordinary text would not hold


def starting_with(start: bytes, sorted_texts: Sequence[bytes]) -> Iterator[bytes]:
    """The texts that begin with `start`."""
    candidates = islice(sorted_texts, bisect_left(sorted_texts, start), None)
    return takewhile(lambda text: text.startswith(start), candidates)


class FixedTexts:
    """The fixed texts that may come next: each tool's call prefix, and after a call, the closing text."""

    def __init__(self, tool_of_prefix: Mapping[str, int], closing: str | None = None) -> None:
        self.tool_of_prefix = {prefix.encode(): tool_idx for prefix, tool_idx in tool_of_prefix.items()}
        self.closing = None if closing is None else closing.encode()
        texts = list(self.tool_of_prefix)
        if self.closing is not None:
            texts.append(self.closing)
        self.sorted = sorted(texts)

    def any_starts_with(self, text: bytes) -> bool:
        return next(starting_with(text, self.sorted), None) is not None

    def prefix_of(self, text: bytes) -> bytes | None:
        """The call prefix that `text` starts with, if any."""
        # No prefix starts with another, so the only candidate is the last one that sorts at or before `text`.
        index = bisect_left(self.sorted, text + b"\xff")
        if index == 0:
            return None
        candidate = self.sorted[index - 1]
        return candidate if candidate in self.tool_of_prefix and text.startswith(candidate) else None


class CallSyntax:
    """The calls that one request allows.

    `answer_kind` is the kind of constraint on a reply that calls no tool, or None if such a reply is free text.
    """

    def __init__(
        self,
        call_format: CallFormat,
        tool_names: Sequence[str],
        is_required: bool,
        is_parallel: bool,
        answer_kind: ConstraintKind | None,
    ) -> None:
        self.tool_names = tool_names
        self.is_required = is_required
        self.answer_kind = answer_kind
        self.answers_in_json = answer_kind == "json"
        self.trigger = (call_format.trigger or "").encode()

        def prefixes(start: str) -> dict[str, int]:
            return {f"{start}{name}{call_format.middle}{{": tool_idx for tool_idx, name in enumerate(tool_names)}

        first = prefixes(call_format.opening)
        if is_required or answer_kind is None:  # otherwise a leading space would rule out the answer
            for whitespace in _LEADING_WHITESPACE:
                first |= prefixes(whitespace + call_format.opening)
        further = prefixes(call_format.separator) if call_format.separator and is_parallel else {}
        self.before_first_call = FixedTexts(first)
        self.after_call = FixedTexts(further, call_format.closing)
