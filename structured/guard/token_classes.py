"""Groups a vocabulary into classes of tokens that a parser state cannot tell apart, so the guard tries one of each.

A token is split into a stem, which is its whole characters before any quote, and a suffix, which is the rest. Inside a
string or a key, the stem is the part that cannot end it.
"""

import codecs
import functools
import re
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from surefoot.structured.guard import utf8
from surefoot.structured.regex.regex import Regex, partition_alphabet
from surefoot.structured.tokens.bitmask import Mask, packed

ClassIds = NDArray[np.int32]
_ProductState = tuple[Regex, ...]
"""A state of the product of several regexes' DFAs."""

_INITIAL_TABLE_ROWS = 16


class TokenClasses:
    """Tables for one vocabulary, which every schema shares."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        stems, suffixes = zip(*map(_split_token, token_bytes), strict=True)

        self.outside_quotes = _class_ids(re.sub(rb"^[ \t\r\n]+", b" ", data) for data in token_bytes)
        """[vocab]. Outside quotes, tokens are alike only if they differ in nothing but their leading whitespace."""
        self.inside_quotes = functools.lru_cache(64)(self._compute_inside_quotes)

        self.missing_bytes = np.array([utf8.num_missing_bytes(suffix) if suffix else 0 for suffix in suffixes])
        """[vocab]. For a token whose suffix is an unfinished character, how many bytes that lacks."""
        self._suffix_ids = _class_ids(suffixes)
        # The same, but with one class for all unfinished characters that lack equally many bytes.
        self._coarse_suffix_ids = _class_ids(
            missing or suffix for missing, suffix in zip(self.missing_bytes.tolist(), suffixes, strict=True)
        )
        self.tokens_by_stem: dict[str, list[int]] = {}  # without those that have `missing_bytes`
        for token in np.flatnonzero(self.missing_bytes == 0).tolist():
            self.tokens_by_stem.setdefault(stems[token], []).append(token)

        # The tokens that open an array or an object and go on into it.
        self._entering_from_outside_quotes = _tokens_matching(rb"[\[{]\s*\S", token_bytes)
        self._entering_from_inside_quotes = _tokens_matching(rb'".*[\[{]\s*\S', token_bytes)

        self.longest_first = np.argsort([-len(stem) for stem in stems], kind="stable")
        """[vocab]. The token ids, by falling length of stem."""
        sorted_stems = [stems[token] for token in self.longest_first]
        lengths = np.array(list(map(len, sorted_stems)))
        starts = np.cumsum(lengths) - lengths
        code_points = np.frombuffer("".join(sorted_stems).encode("utf-32-le"), np.uint32)
        # A symbol is an index into `_alphabet`, the code points that occur in any stem.
        self._alphabet, symbols = np.unique(code_points, return_inverse=True)
        # Column j has symbol j of every stem that has one. Those stems are a prefix of `longest_first`.
        self._columns = [symbols[starts[lengths > column] + column] for column in range(lengths[0])]
        self.max_stem_length = len(self._columns)
        self._partition_indices = functools.lru_cache(256)(self._compute_partition_indices)

    def entering_container(self, in_quotes: bool) -> Mask:
        """The tokens that may open an array or an object and go on into it."""
        return self._entering_from_inside_quotes if in_quotes else self._entering_from_outside_quotes

    def _compute_inside_quotes(self, regexes: _ProductState) -> ClassIds:
        """[vocab]. Tokens share a class if their stems lead to the same derivatives, and their suffixes are alike."""
        state_ids = {regexes: 0}
        end_states = self._run_stems(state_ids)
        # Which character is unfinished matters only in a state that tells characters beyond ASCII apart.
        is_uniform = np.array([all(map(_treats_non_ascii_alike, state)) for state in state_ids])
        suffix_ids = np.where(is_uniform[end_states], self._coarse_suffix_ids, self._suffix_ids)
        pairs = end_states.astype(np.int64) * len(suffix_ids) + suffix_ids
        return np.unique(pairs, return_inverse=True)[1].astype(np.int32)

    def _run_stems(self, state_ids: dict[_ProductState, int]) -> NDArray[np.int32]:
        """Runs all stems through the product DFA from state 0, a column at a time, and returns each one's end state.

        The DFA is built as its states are reached, and new states are added to `state_ids`.
        """
        table = np.full((_INITIAL_TABLE_ROWS, len(self._alphabet)), -1, np.int32)  # [state, symbol] -> next state
        filled_rows: set[int] = set()
        current = np.zeros(len(self.longest_first), np.int32)  # in the order of `longest_first`
        for column in self._columns:
            active = current[: len(column)]
            states = list(state_ids)
            reached = set(np.flatnonzero(np.bincount(active)).tolist())
            for state_id in reached - filled_rows:
                filled_rows.add(state_id)
                if state_id >= len(table):
                    table = np.resize(table, (2 * state_id, len(self._alphabet)))
                table[state_id] = self._transition_row(states[state_id], state_ids)
            active[:] = table[active, column]
        end_states = np.empty_like(current)
        end_states[self.longest_first] = current
        return end_states

    def _transition_row(self, state: _ProductState, state_ids: dict[_ProductState, int]) -> NDArray[np.int32]:
        """[symbol]. The id of the next state. New states are added to `state_ids`."""
        classes = frozenset().union(*(regex.first_classes for regex in state))
        next_ids = []
        for ranges in partition_alphabet(classes):
            next_state = tuple(regex.derivative(chr(ranges[0][0])) for regex in state)
            next_ids.append(state_ids.setdefault(next_state, len(state_ids)))
        return np.array(next_ids, np.int32)[self._partition_indices(classes)]

    def _compute_partition_indices(self, classes: frozenset[Regex]) -> NDArray[np.int32]:
        """[symbol]. The index of the set in `partition_alphabet(classes)` that the symbol is in."""
        partition = partition_alphabet(classes)
        starts = sorted((low, index) for index, ranges in enumerate(partition) for low, _ in ranges)
        lows, indices = np.array(starts, np.int32).T
        return np.take(indices, np.searchsorted(lows, self._alphabet, side="right") - 1)


def _class_ids(keys: Iterable[Hashable]) -> ClassIds:
    """Numbers the keys so that equal keys get equal ids."""
    ids: dict[Hashable, int] = {}
    return np.array([ids.setdefault(key, len(ids)) for key in keys], np.int32)


def _split_token(data: bytes) -> tuple[str, bytes]:
    """The token's stem and suffix."""
    try:
        stem, num_decoded = codecs.utf_8_decode(data.partition(b'"')[0], "strict", False)
    except UnicodeDecodeError:
        return "", data
    return stem, data[num_decoded:]


def _tokens_matching(pattern: bytes, token_bytes: Sequence[bytes]) -> Mask:
    return packed(np.array([re.search(pattern, data, re.DOTALL) is not None for data in token_bytes]))


def _treats_non_ascii_alike(regex: Regex) -> bool:
    """Whether every character beyond ASCII has the same derivative."""
    non_ascii_sets = [ranges for ranges in partition_alphabet(regex.first_classes) if ranges[-1][1] > 0x7F]
    return len({regex.derivative(chr(ranges[0][0])) for ranges in non_ascii_sets}) == 1
