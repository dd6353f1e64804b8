"""Finds a short way to finish a reply. That there is one is what makes a token safe, and its length is what a budget
must keep in reserve."""

import functools
import heapq
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

from surefoot.structured.guard.containers import Frame, InArray, InObject, opened
from surefoot.structured.guard.parser import Cursor, Level, Phase, Reader
from surefoot.structured.json_schema.shapes import Scalar, Shape, Shapes
from surefoot.structured.regex.regex import NOTHING, Regex, both, either, negation, plainest, within
from surefoot.structured.regex.regex import text as literal

_MOST_TRIES = 1000
_STARTS_AND_MARKS = '"0123456789-tfn[]{},:'


class Ending(NamedTuple):
    """The better of two is the smaller."""

    repeats: bool  # it would make an unfinished item equal to an earlier one
    length: int
    text: str


class Closer:
    def __init__(self, shapes: Shapes) -> None:
        self.reader = Reader(shapes)
        self._samples = shapes.samples
        self._rest = functools.lru_cache(1024)(self._rest_of)

    def forget(self) -> None:
        """Call it when the samples have changed."""
        self._rest.cache_clear()

    def instance(self, shape: Shape) -> str | None:
        """A shortest one."""
        if isinstance(shape, Scalar):
            return _scalar_ending(shape, "", shape.spelling)
        frame = opened(-1, shape)
        return None if (rest := self._rest(frame)) is None else "[{"[isinstance(frame, InObject)] + rest

    def closing(self, cursor: Cursor) -> bytes | None:
        if not cursor.pending:
            return next((ending.encode() for ending in self.endings(cursor)), None)
        low, high = _code_points(cursor.pending)
        for _, regex in cursor.reading if cursor.in_quotes else ():
            for char in (char for ranges in regex.edges.values() for char in plainest(within(ranges, low, high))):
                rest = char.encode()[len(cursor.pending) :]
                if (moved := self.reader.feed(cursor, rest)) and (ending := self.closing(moved)) is not None:
                    return rest + ending
        return None

    def endings(self, cursor: Cursor) -> Iterator[str]:
        """Ways to finish, shortest first. After the best come those that leave it at some character, and so on."""
        order = count()
        queue = [(best.length, next(order), "", cursor, best)] if (best := self._best(cursor)) else []
        repeats = 0
        while queue and repeats < _MOST_TRIES:
            _, _, path, at, ending = heapq.heappop(queue)
            if ending.repeats:
                repeats += 1
            else:
                yield path + ending.text
            for char in (*ending.text, ""):
                for other in _next_characters(at):
                    if other != char and (moved := self.reader.step(at, other)) and (best := self._best(moved)):
                        heapq.heappush(queue, (len(path) + 1 + best.length, next(order), path + other, moved, best))
                if not char or (moved := self.reader.step(at, char)) is None:
                    break  # a repeated item ends here, so no later change would help
                at, path = moved, path + char

    def _best(self, cursor: Cursor) -> Ending | None:
        """From the innermost level out, the best ending for each value that the level might be."""
        level: Level | None = cursor.level
        endings: dict[int, Ending] = {}

        def offer(value: int, text: str | None, repeats: bool = False) -> None:
            if text is not None and (value not in endings or (repeats, len(text), text) < endings[value]):
                endings[value] = Ending(repeats, len(text), text)

        if cursor.phase is Phase.BEFORE_KEY:
            cursor = self.reader.at_key(cursor)
        so_far = cursor.text[cursor.mark :]
        if cursor.phase is Phase.KEY:
            for frame, regex in cursor.reading:
                if (key := regex.shortest) is not None and (samples := self._samples[frame.awaits]):
                    rest = self._rest(frame.with_key(so_far + key))
                    offer(frame.owner, None if rest is None else f"{key}:{samples[0]}{rest}")
            level = cursor.level.outer
        elif cursor.reading:
            for (value, shape), regex in cursor.reading:
                offer(value, _scalar_ending(shape, so_far, regex))
        elif cursor.phase is Phase.BEFORE_VALUE or cursor.phase is Phase.BEFORE_COLON:
            for frame in cursor.level.frames:
                for sample in self._samples[frame.awaits][:1]:
                    offer(frame.awaits, ":" * (cursor.phase is Phase.BEFORE_COLON) + sample)
        elif (level := cursor.level.outer) is None:
            return Ending(False, 0, "")
        else:
            for frame in cursor.level.frames:
                offer(frame.owner, self._rest(frame))

        while level and level.outer:
            inner, endings = endings, {}
            for frame in level.frames:
                if ending := inner.get(frame.awaits):
                    done: Frame | None = frame
                    if isinstance(frame, InArray) and frame.shape.unique:
                        done = frame.with_item((cursor.text + ending.text)[level.item_start :])
                    rest = self._rest(done or frame)
                    offer(frame.owner, None if rest is None else ending.text + rest, ending.repeats or done is None)
            level = level.outer
        return min(endings.values(), default=None)

    def _rest_of(self, frame: Frame) -> str | None:
        """From the end of a container's latest value to its closing bracket."""
        parts = self._last_items(frame) if isinstance(frame, InArray) else self._last_members(frame)
        if parts is None:
            return None
        return "," * bool(parts and frame.begun) + ",".join(parts) + "]}"[isinstance(frame, InObject)]

    def _last_items(self, start: InArray) -> list[str] | None:
        """Dijkstra's search over the counts."""
        order, visited = count(), set()
        queue: list[tuple[int, int, InArray, list[str]]] = [(0, next(order), start, [])]
        while queue:
            length, _, frame, items = heapq.heappop(queue)
            if frame.may_close:
                return items
            if (frame.begun, frame.hits) not in visited:
                visited.add((frame.begun, frame.hits))
                for longer in frame.next_items():
                    fresh = ((item, done) for item in self._samples[longer.awaits] if (done := longer.with_item(item)))
                    for item, done in islice(fresh, 1):
                        heapq.heappush(queue, (length + len(item) + 1, next(order), done, [*items, item]))
        return None

    def _last_members(self, frame: InObject) -> list[str] | None:
        """The required ones, and then the shortest others until there are enough."""
        shape = frame.shape

        def member(key: Regex, value: int) -> str | None:
            return f"{key.shortest}:{self._samples[value][0]}" if key.shortest and self._samples[value] else None

        chosen = {at: member(shape.named[at].key, shape.named[at].value) or "" for at in frame.missing}
        if not all(chosen.values()):
            return None
        while frame.begun + len(chosen) < shape.least:
            unused = [(at, entry) for at, entry in enumerate(shape.named) if not frame.past >> at & 1]
            options = [(at, entry.key, entry.value) for at, entry in unused if at not in chosen]
            options += [
                (len(shape.named) + len(chosen), _new_key(e.key, frame.other_keys), e.value) for e in shape.others
            ]
            found = [(len(text), at, text, key.shortest) for at, key, value in options if (text := member(key, value))]
            if not found:
                return None
            _, at, chosen[at], key = min(found)
            frame = frame._replace(other_keys=frame.other_keys | {key or ""})
        fits = shape.most is None or frame.begun + len(chosen) <= shape.most
        return [chosen[at] for at in sorted(chosen)] if fits else None


@functools.lru_cache(4096)
def _next_key(keys: Regex, earlier: tuple[Regex, ...]) -> Regex:
    key = both(keys, negation(either(*earlier))).shortest
    return NOTHING if key is None else literal(key)


def _new_key(keys: Regex, used: frozenset[str]) -> Regex:
    """Every reply goes down one list of short keys, so that the searches for them are shared."""
    earlier: tuple[Regex, ...] = ()
    while (key := _next_key(keys, earlier)).shortest in used:
        earlier += (key,)
    return key


def _scalar_ending(shape: Scalar, so_far: str, rest: Regex) -> str | None:
    return rest.shortest if shape.multiples is None else shape.multiples.ending(so_far, rest)


def _next_characters(cursor: Cursor) -> list[str]:
    inner = [char for _, regex in cursor.reading for ranges in regex.edges.values() for char in plainest(ranges, 64)]
    if cursor.reading:
        return list(dict.fromkeys(inner if cursor.in_quotes else [*inner, *"]},"]))
    return list(_STARTS_AND_MARKS)


def _code_points(start: bytes) -> tuple[int, int]:
    """The first and last whose UTF-8 begins this way."""
    size = 2 if start[0] < 0xE0 else 3 if start[0] < 0xF0 else 4
    bits = start[0] & 0x7F >> size
    for byte in start[1:]:
        bits = bits << 6 | byte & 0x3F
    free = 6 * (size - len(start))
    return max(bits << free, {2: 0x80, 3: 0x800, 4: 0x10000}[size]), (bits + 1 << free) - 1
