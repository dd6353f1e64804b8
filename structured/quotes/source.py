"""The text that a request's quotes come from, indexed in linear time and memory."""

import copy
import json
import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from surefoot.errors import OptionError
from surefoot.structured.quotes.boundaries import find_boundaries

Positions = NDArray[np.intp]

_ASCII_WIDTHS = np.array([len(json.dumps(chr(code), ensure_ascii=False)) - 2 for code in range(0x80)], np.uint8)
_FIRST_OF_EACH_WIDTH = (0x800, 0x10000)  # in UTF-8, beyond two bytes
_MAX_SLICES_WITHOUT_NUMPY = 128
_MAX_COMPARED_BYTES = 128


class Source:
    """A text, and the places in it where a quote may start and end.

    A position counts characters of `text`. An offset counts bytes of `json`, which is how a reply writes the text.
    """

    def __init__(self, text: str) -> None:
        try:
            self.json = json.dumps(text, ensure_ascii=False)[1:-1].encode()
        except UnicodeEncodeError:
            raise OptionError("the source of the quotes is not valid Unicode; give it as UTF-8") from None
        self.text = text
        self._barred = ""
        self.json_array = np.frombuffer(self.json + bytes(_MAX_COMPARED_BYTES), np.uint8)
        """`json`, with zeros after it."""
        code_points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        self.may_start, self.may_end = find_boundaries(text, code_points)
        """[position]"""
        self.offsets = np.zeros(len(text) + 1, np.int32)
        """[position]"""
        np.cumsum(_json_widths(code_points), dtype=np.int32, out=self.offsets[1:])

        beyond = len(self.json) + 1
        ends = np.append(self.offsets[self.may_end], np.int32(beyond))
        self.next_end = np.repeat(ends, np.diff(ends, prepend=-1))
        """[offset]. The first offset from there on at which a quote may end, or else one beyond the text."""

    def barring(self, marker: str) -> "Source":
        """This source, but that no quote may hold all of `marker`. An empty one bars nothing."""
        source = copy.copy(self)
        source._barred = marker
        return source

    def farthest_ends(self, starts: Positions, max_length: int | None) -> Positions:
        """For each of these positions, the last at which a quote from there might end."""
        found = re.finditer(re.escape(self._barred), self.text) if self._barred else ()
        limits = np.array([*(match.end() - 1 for match in found), len(self.text)])
        farthest: Positions = limits.take(limits.searchsorted(starts + len(self._barred) - 1), mode="clip")
        return farthest if max_length is None else np.minimum(farthest, starts + min(max_length, len(self.text)))

    def find(self, value: str) -> tuple[int, int] | None:
        """The start and end of the first span that equals `value`, or None if `value` is no quote."""
        return next(self.find_all(value), None)

    def find_all(self, value: str) -> Iterator[tuple[int, int]]:
        """Each span that equals `value`, in order."""
        start = self.text.find(value) if value else -1
        while start >= 0:
            end = start + len(value)
            if self.may_start[start] and self.may_end[end]:
                yield start, end
            start = self.text.find(value, start + 1)

    def may_start_at(self, offset: int) -> bool:
        position = self.offsets.searchsorted(np.int32(offset))
        return bool(self.offsets[position] == offset and self.may_start[position])

    def distinct_slices(self, offsets: Positions, lengths: NDArray[np.integer]) -> set[bytes]:
        """The texts of `json` that have these offsets and lengths."""
        if len(offsets) > _MAX_SLICES_WITHOUT_NUMPY and (width := int(lengths.max())) <= _MAX_COMPARED_BYTES:
            num_words = max(1, (width + 7) // 8)
            windows = np.ndarray(len(self.json) + 1, f"V{8 * num_words}", self.json_array, strides=(1,))[offsets]
            # In a text that repeats itself, most are the same as the one before.
            words = windows.view(np.uint64)
            differing = np.flatnonzero(words[num_words:] != words[:-num_words]) // num_words
            is_new = np.append(True, lengths[1:] != lengths[:-1])
            is_new[differing + 1] = True
            offsets = offsets[is_new]
            lengths = lengths[is_new]
        data = self.json
        return {data[start:end] for start, end in zip(offsets.tolist(), (offsets + lengths).tolist(), strict=True)}


def _json_widths(code_points: NDArray[np.uint32]) -> NDArray[np.uint8]:
    """The bytes that each character takes in a JSON string."""
    widths = np.append(_ASCII_WIDTHS, np.uint8(2)).take(code_points, mode="clip")
    for first in _FIRST_OF_EACH_WIDTH:
        widths += code_points >= first
    return widths
