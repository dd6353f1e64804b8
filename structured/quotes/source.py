"""The text that a request's quotes come from, indexed in linear time and memory."""

import json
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
        padded = self.json + bytes(2 * _MAX_COMPARED_BYTES)
        self.json_array = np.frombuffer(padded, np.uint8)
        """`json`, with zeros after it."""
        # The eight bytes from each offset on.
        self._words = np.ndarray(len(self.json) + _MAX_COMPARED_BYTES, np.uint64, padded, strides=(1,))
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
        if len(offsets) > _MAX_SLICES_WITHOUT_NUMPY and lengths.max() <= _MAX_COMPARED_BYTES:
            # In a text that repeats itself, most are the same as the one before.
            is_new = lengths[1:] != lengths[:-1]
            for skipped in range(0, int(lengths.max()), self._words.itemsize):
                words = self._words[skipped:][offsets]
                is_new |= words[1:] != words[:-1]
            kept = np.append(0, np.flatnonzero(is_new) + 1)
            offsets = offsets[kept]
            lengths = lengths[kept]
        data = self.json
        return {data[start:end] for start, end in zip(offsets.tolist(), (offsets + lengths).tolist(), strict=True)}


def _json_widths(code_points: NDArray[np.uint32]) -> NDArray[np.uint8]:
    """The bytes that each character takes in a JSON string."""
    widths = np.append(_ASCII_WIDTHS, np.uint8(2)).take(code_points, mode="clip")
    for first in _FIRST_OF_EACH_WIDTH:
        widths += code_points >= first
    return widths
