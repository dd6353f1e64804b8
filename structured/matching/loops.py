"""Finds a JSON value that repeats itself without end, for the option `detect_loops`.

A verdict depends only on the request and on the tokens so far, so it is the same inside a draft as outside one.
"""

import json
import reprlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from surefoot.structured.json_schema.shapes import ROOT_NODE
from surefoot.structured.json_schema.summary import NodeSummary, SchemaSummary
from surefoot.structured.matching.json_position import JsonPosition, OpenValue

_CHECK_BYTES = 32  # the text is looked at each time it has grown by this much
_MATCH_BYTES = 192  # the text has a period once its last so many bytes have been written that far back too
_MAX_PERIOD = 1024
_STRING_REPEATS = 8
_STRING_BYTES = 256
_ITEM_REPEATS = 32
_ITEM_BYTES = 1024  # without whitespace
_SCALAR_REPEATS = 256  # of numbers, booleans and nulls, which are often equal in real data
_WHITESPACE = b" \t\r\n"


class Loop(NamedTuple):
    pointer: str  # of the value that does not end
    unit: bytes  # the text that repeats
    repeats: int

    def __str__(self) -> str:
        unit = reprlib.repr(self.unit.decode(errors="ignore"))
        return f"the value at {self.pointer} repeats itself without end ({unit}, {self.repeats} times so far)"


class LoopState(NamedTuple):
    """What the detector knows of one text."""

    unread: bytes = b""  # since the last check
    tail: bytes = b""  # the end of what has been read
    position: JsonPosition = JsonPosition()
    period: int = 0  # of the tail; 0 if it has none
    run_bytes: int = 0  # for how long the text has kept to that period
    loop: Loop | None = None  # once found, it stays


class LoopDetector:
    """`originals` are the texts that the reply may copy. A run that one of them holds is data, and not a loop."""

    def __init__(self, summary: SchemaSummary, originals: Sequence[str]) -> None:
        self._summary = summary
        self._originals = originals

    def advance(self, state: LoopState, data: bytes) -> LoopState:
        if state.loop is not None:
            return state
        unread = state.unread + data
        if len(unread) < _CHECK_BYTES:
            return state._replace(unread=unread)
        text = state.tail + unread
        period, run_bytes = _final_run(text, state, len(unread))
        state = LoopState(b"", text[-_MATCH_BYTES - _MAX_PERIOD :], state.position.after(unread), period, run_bytes)
        return state._replace(loop=self._find_loop(state)) if period else state

    def _find_loop(self, state: LoopState) -> Loop | None:
        position = state.position
        # The value that repeats is the innermost one that has been open for a whole period.
        depth = sum(value.start < position.offset - state.period for value in position.open_values) - 1
        if depth < 0:
            return None
        value = position.open_values[depth]
        unit = state.tail[-state.period :]
        repeats = state.run_bytes // state.period
        if value.opener == b'"':
            is_loop = self._is_string_loop(position, depth, unit, repeats)
        else:
            is_loop = self._is_container_loop(state, depth, unit.translate(None, _WHITESPACE), repeats)
        if not is_loop:
            return None
        # If each turn opens one more value, those are inside the one that is to blame.
        run_start = position.offset - state.run_bytes
        outer_depth = sum(value.start <= run_start for value in position.open_values) - 1
        return Loop(position.pointer(min(depth, max(outer_depth, 0))), unit, repeats)

    def _is_string_loop(self, position: JsonPosition, depth: int, unit: bytes, repeats: int) -> bool:
        if repeats < _STRING_REPEATS or repeats * len(unit) < _STRING_BYTES:
            return False
        if position.expects_key:
            node = self._node_within(position.open_values[: depth - 1])
            required_length = None if node is None or node.additional_node is None else 0
        else:
            node = self._node_within(position.open_values[:depth])
            required_length = None if node is None else node.endless_string_from
        length = position.offset - position.open_values[depth].start
        if required_length is None or length < _most_bytes(required_length, unit) + _STRING_BYTES:
            return False
        return unit * (repeats - 1) not in self._escaped_originals

    def _is_container_loop(self, state: LoopState, depth: int, unit: bytes, repeats: int) -> bool:
        if not unit:  # the grammar bounds whitespace
            return False
        is_scalar = not any(opener in unit for opener in b'"[{')
        needed = _SCALAR_REPEATS if is_scalar else max(_ITEM_REPEATS, min(_SCALAR_REPEATS, _ITEM_BYTES // len(unit)))
        if repeats < needed:
            return False
        position = state.position
        value = position.open_values[depth]
        is_nesting_deeper = position.offset - value.start < state.run_bytes // 2
        if not is_nesting_deeper:
            node = self._node_within(position.open_values[:depth])
            if node is None or not _may_grow_for_ever(node, value, needed):
                return False
        return unit * (repeats - 1) not in self._compact_originals

    def _node_within(self, containers: Sequence[OpenValue]) -> NodeSummary | None:
        """The summary of the value that the last of these nested containers is writing, if the schema has one."""
        node = self._summary[ROOT_NODE]
        for container in containers:
            if container.opener == b"[":
                child = node.items[min(container.num_before, len(node.items) - 1)] if node.items else None
            else:
                child = next((key.node for key in node.keys if key.text == container.key), node.additional_node)
            if child is None:
                return None
            node = self._summary[child]
        return node

    @cached_property
    def _escaped_originals(self) -> bytes:
        return json.dumps(self._originals, ensure_ascii=False).encode(errors="replace")

    @cached_property
    def _compact_originals(self) -> bytes:
        return "".join(self._originals).encode(errors="replace").translate(None, _WHITESPACE)


def _final_run(text: bytes, before: LoopState, num_new: int) -> tuple[int, int]:
    """The period with which the text ends, and for how many bytes it is known to have had it. Zeros if it has none."""
    if before.period and text[-num_new:] == text[-num_new - before.period : -before.period]:
        return before.period, before.run_bytes + num_new
    earlier = text.rfind(text[-_MATCH_BYTES:], -_MATCH_BYTES - _MAX_PERIOD, -1)
    if earlier < 0:
        return 0, 0
    return len(text) - _MATCH_BYTES - earlier, len(text) - earlier


def _most_bytes(num_chars: int, unit: bytes) -> int:
    """How many bytes so many characters may take, in a string that repeats `unit`."""
    if b"\\" in unit:
        return num_chars * len(r"\ud83d\ude00")
    return num_chars if unit.isascii() else num_chars * 4


def _may_grow_for_ever(node: NodeSummary, container: OpenValue, num_spare: int) -> bool:
    """Whether the container has no largest size, and is `num_spare` items past the size that it must have."""
    if container.opener == b"{":
        return node.additional_node is not None
    return node.max_items is None and container.num_before + 1 >= node.min_items + num_spare
