"""Finds the shortest and the longest span from each start that meets a quote's pattern and lengths.

A text can still become a quote exactly if it is the start of some longest span. So a mask needs no search.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.structured.json_schema.shapes import QuoteRule
from surefoot.structured.quotes.source import Positions, Source
from surefoot.structured.regex.regex import NOTHING, Regex
from surefoot.structured.work_limit import checkpoint

_CHARS_PER_CHECKPOINT = 1024


class Extents(NamedTuple):
    """All in bytes of the source's JSON."""

    starts: Positions  # those from which there is a span
    shortest: NDArray[np.int32]  # [offset]: the length of the shortest span from there
    longest: NDArray[np.int32]  # [offset]


def find_extents(source: Source, rule: QuoteRule) -> Extents:
    starts = np.flatnonzero(source.may_start)
    limits = source.farthest_ends(starts, rule.max_length)
    if rule.pattern is None:
        spans = _plain_spans(source, starts, limits, rule.min_length)
    else:
        spans = _matching_spans(source, starts, limits, rule.min_length, rule.pattern)
    start_offsets, first_ends, last_ends = source.offsets[spans]
    shortest, longest = np.zeros((2, len(source.json)), np.int32)
    shortest[start_offsets] = first_ends - start_offsets
    longest[start_offsets] = last_ends - start_offsets
    return Extents(start_offsets.astype(np.intp), shortest, longest)


def _plain_spans(source: Source, starts: Positions, limits: Positions, min_length: int) -> Positions:
    """[3, spans]: the position of each start that has a span, of its first end and of its last up to its limit."""
    ends = np.flatnonzero(source.may_end)
    num_ends_before = np.append(0, np.cumsum(source.may_end))
    first = num_ends_before.take(starts + min_length, mode="clip")
    last = num_ends_before[limits + 1] - 1
    has_span = first <= last
    return np.stack([starts[has_span], ends[first[has_span]], ends[last[has_span]]])


@dataclass(eq=False, slots=True)
class _Run:
    """The matches that have reached one state of the pattern's DFA, and so go on alike."""

    ends: list[int] = field(default_factory=list)  # the positions at which it has accepted
    size: int = 1  # the runs that it is made of
    merged_into: "_Run | None" = None
    merged_at: int = 0


def _matching_spans(source: Source, starts: Positions, limits: Positions, min_length: int, pattern: Regex) -> Positions:
    """The same as `_plain_spans`, for the spans that match a pattern."""
    spans: list[int] = []
    for start, limit, first_run in zip(starts.tolist(), limits.tolist(), _run_pattern(source, pattern), strict=True):
        checkpoint()
        first_end = last_end = 0
        since = start + min_length
        run = first_run
        while run is not None:
            low = bisect_left(run.ends, since)
            high = bisect_right(run.ends, limit)
            if low < high:
                first_end = first_end or run.ends[low]
                last_end = run.ends[high - 1]
            since = max(since, run.merged_at)
            run = run.merged_into
        if first_end:
            spans += (start, first_end, last_end)
    return np.array(spans, np.intp).reshape(-1, 3).T


def _run_pattern(source: Source, pattern: Regex) -> list[_Run | None]:
    """Matches from all starts in one pass, and returns each one's run. Runs that meet are merged."""
    run_by_start: list[_Run | None] = []
    live: dict[Regex, _Run] = {}
    flags = zip(source.text, source.may_start[:-1].tolist(), source.may_end[1:].tolist(), strict=True)
    for end, (char, may_start, may_end) in enumerate(flags, 1):
        if end % _CHARS_PER_CHECKPOINT == 0:
            checkpoint()
        if live:
            before = live
            live = {}
            for state, run in before.items():
                rest = state.derivative(char)
                if rest is not NOTHING:
                    live[rest] = _merged(live[rest], run, end) if rest in live else run
        if may_start:
            rest = pattern.derivative(char)
            if rest is not NOTHING and rest not in live:
                live[rest] = _Run()
            run_by_start.append(live.get(rest))
        if may_end:
            for state, run in live.items():
                if state.is_nullable:
                    run.ends.append(end)
    return run_by_start


def _merged(one: _Run, other: _Run, position: int) -> _Run:
    """The smaller run joins the larger, which keeps each chain of merges short."""
    larger, smaller = (one, other) if one.size >= other.size else (other, one)
    smaller.merged_into = larger
    smaller.merged_at = position
    larger.size += smaller.size
    return larger
