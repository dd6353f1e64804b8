"""Finds where a quote may start and end: between graphemes, not inside a word, and not on whitespace."""

import functools

import numpy as np
import regex
from numpy.typing import NDArray

Flags = NDArray[np.bool_]

# These scripts put no space between words, so any grapheme may start or end one.
_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Bopomofo", "Yi", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNSPACED = regex.compile(r"[\p{Line_Break=SA}ーｰ〆" + "".join(rf"\p{{{name}}}" for name in _UNSPACED_SCRIPTS) + "]")
_WORD_CHAR = regex.compile(r"[\p{L}\p{N}_]")
# A grapheme of several characters has one of these. CR LF is left out, as no quote starts or ends on whitespace.
_JOINING_BREAKS = ("Extend", "ZWJ", "SpacingMark", "Prepend", "L", "V", "T")
_JOINING = regex.compile("[" + "".join(rf"\p{{Grapheme_Cluster_Break={name}}}" for name in _JOINING_BREAKS) + "]")
_GRAPHEME = regex.compile(r"\X")
_FLAG_LETTERS = (0x1F1E6, 0x1F1FF)  # regional indicators, two of which make a flag
_CACHED_CHARS = 1 << 16
# The bits of a character's kind.
_IS_WORD = 1
_IS_SPACE = 2
_IS_JOINING = 4


def find_boundaries(text: str, code_points: NDArray[np.uint32]) -> tuple[Flags, Flags]:
    """Returns, for each position from 0 to `len(text)`, whether a quote may start there, and whether one may end."""
    kinds = _kinds(code_points)
    is_break = _grapheme_breaks(text, code_points, bool((kinds & _IS_JOINING).any()))
    is_word = kinds[is_break[:-1]] & _IS_WORD != 0  # by grapheme, as its first character is
    is_break[np.flatnonzero(is_break)[1:-1][is_word[:-1] & is_word[1:]]] = False
    is_visible = kinds & _IS_SPACE == 0
    return is_break & np.append(is_visible, False), is_break & np.append(False, is_visible)


def _kinds(code_points: NDArray[np.uint32]) -> NDArray[np.uint8]:
    """The kind of each character. Each distinct one is looked at once."""
    table = np.zeros(int(code_points.max(initial=0)) + 1, np.uint8)
    table[code_points] = 1
    distinct = np.flatnonzero(table)
    table[distinct] = [_kind_of(chr(code_point)) for code_point in distinct.tolist()]
    return table[code_points]


@functools.lru_cache(_CACHED_CHARS)
def _kind_of(char: str) -> int:
    is_word = bool(_WORD_CHAR.match(char)) and not _UNSPACED.match(char)
    return _IS_WORD * is_word | _IS_SPACE * char.isspace() | _IS_JOINING * bool(_JOINING.match(char))


def _grapheme_breaks(text: str, code_points: NDArray[np.uint32], has_joining: bool) -> Flags:
    """For each position from 0 to `len(text)`, whether it is between two graphemes."""
    is_flag_letter = (code_points >= _FLAG_LETTERS[0]) & (code_points <= _FLAG_LETTERS[1])
    is_break = np.full(len(text) + 1, not has_joining)
    if has_joining:
        # `regex` takes quadratic time over a run of flags, so it is shown a plain symbol in their place.
        shown = np.where(is_flag_letter, ord("#"), code_points).astype("<u4").tobytes().decode("utf-32-le")
        is_break[np.cumsum([0, *map(len, _GRAPHEME.findall(shown))])] = True
    positions = np.flatnonzero(is_flag_letter)
    run_starts = np.maximum.accumulate(np.where(np.diff(positions, prepend=-2) > 1, positions, 0))
    is_break[positions[(positions - run_starts) % 2 == 1]] = False
    return is_break
