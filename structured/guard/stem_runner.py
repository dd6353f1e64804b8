"""Runs every token's stem through a set of regexes at once, with numpy."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from surefoot.structured.regex.regex import Regex, partition_alphabet
from surefoot.structured.work_limit import checkpoint

ProductState = tuple[Regex, ...]
"""A state of the product of several regexes' DFAs."""

_INITIAL_TABLE_ROWS = 16


class StemRunner:
    def __init__(self, stems: Sequence[str]) -> None:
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

    def run(self, state_ids: dict[ProductState, int]) -> NDArray[np.int32]:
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
                checkpoint()
                filled_rows.add(state_id)
                if state_id >= len(table):
                    table = np.resize(table, (2 * state_id, len(self._alphabet)))
                table[state_id] = self._transition_row(states[state_id], state_ids)
            active[:] = table[active, column]
        end_states = np.empty_like(current)
        end_states[self.longest_first] = current
        return end_states

    def _transition_row(self, state: ProductState, state_ids: dict[ProductState, int]) -> NDArray[np.int32]:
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
