"""`multipleOf` as part of a grammar, for a value that the guard cannot follow.

The multiples of a number are regular, but their regex is exponentially long. So they are written as an automaton whose
states hold a remainder. "Numeral" and "scaled value" are as in `regex/numbers.py`.
"""

import functools
import math
from collections import defaultdict
from typing import NamedTuple

from surefoot.structured.regex.multiples import Multiples
from surefoot.structured.regex.numbers import as_written, to_numeral
from surefoot.structured.regex.regex import Regex, literal, union

MAX_LISTED = 2000
_MAX_STATES = 10_000


class NumberState(NamedTuple):
    is_final: bool
    chars_by_target: dict[int, str]


NumberAutomaton = dict[int, NumberState]
"""The states from which a numeral can be finished. It starts at state 0."""


def _step(multiples: Multiples) -> int:
    """The distance between the scaled values of two neighbouring multiples."""
    return math.lcm(*((as_written(each) * 10**multiples.max_places).numerator for each in multiples.divisors))


def _scaled_multiples(multiples: Multiples) -> tuple[int, int]:
    """The lowest and the highest n for which n steps lie in the interval."""
    low, high = multiples.interval.scaled_limits(multiples.max_digits, multiples.max_places)
    return -(-low // _step(multiples)), high // _step(multiples)


def multiples_regex(numerals: Regex, multiples: Multiples) -> Regex | None:
    """The multiples among the numerals, if they are all of them or are few."""
    if _step(multiples) == 1:
        return numerals
    first, last = _scaled_multiples(multiples)
    return listed_multiples(numerals, multiples) if last - first < MAX_LISTED else None


def listed_multiples(numerals: Regex, multiples: Multiples) -> Regex:
    """The `MAX_LISTED` multiples that are nearest to zero, each with any number of its trailing zeros."""
    first, last = _scaled_multiples(multiples)
    first = max(first, min(-MAX_LISTED // 2, last + 1 - MAX_LISTED))
    step = _step(multiples)
    texts = []
    for count in range(first, min(last + 1, first + MAX_LISTED)):
        numeral = "-" * (count < 0) + to_numeral(abs(count) * step, multiples.max_places)
        texts.append(numeral)
        while "." in numeral and numeral[-1] in "0.":
            numeral = numeral[:-1]
            texts.append(numeral)
    return union(*map(literal, filter(numerals.matches, texts)))


def number_automaton(numerals: Regex, multiples: Multiples | None) -> NumberAutomaton | None:
    """The automaton for the numerals, or for the multiples among them. None if it has too many states."""
    step = 1 if multiples is None else _step(multiples)
    max_places = 0 if multiples is None else multiples.max_places
    representatives: dict[tuple[int | None, ...], int] = {}

    @functools.cache
    def reduced(remainder: int) -> int:
        """One remainder for all that the same further digits turn into a multiple."""
        powers = (10**length for length in range(len(str(step)) + 1))
        endings = tuple(ending if (ending := -remainder * power % step) < power else None for power in powers)
        return representatives.setdefault(endings, remainder)

    # A state is the regex for the rest, the remainder of the digits so far, and the decimal places that are left.
    states: list[tuple[Regex, int, int | None]] = [(numerals, reduced(0), None)]
    index_of = {states[0]: 0}
    automaton: NumberAutomaton = {}
    for index, (rest, remainder, places_left) in enumerate(states):  # the list grows during the loop
        chars_by_target: dict[int, str] = defaultdict(str)
        for next_rest, ranges in rest.transitions.items():
            for char in (chr(code) for low, high in ranges for code in range(low, high + 1)):
                if multiples is not None and char.isdigit():
                    next_remainder = reduced((remainder * 10 + int(char)) % step)
                    target = next_rest, next_remainder, None if places_left is None else places_left - 1
                else:
                    target = next_rest, remainder, max_places if char == "." else places_left
                if target not in index_of:
                    index_of[target] = len(states)
                    states.append(target)
                chars_by_target[index_of[target]] += char
        if len(states) > _MAX_STATES:
            return None
        scaled = remainder * 10 ** (max_places if places_left is None else places_left)
        automaton[index] = NumberState(rest.is_nullable and scaled % step == 0, chars_by_target)
    return _without_dead_ends(automaton)


def _without_dead_ends(automaton: NumberAutomaton) -> NumberAutomaton:
    sources = defaultdict(set)
    for index, state in automaton.items():
        for target in state.chars_by_target:
            sources[target].add(index)
    stack = [index for index, state in automaton.items() if state.is_final]
    live = set(stack)
    while stack:
        found = sources[stack.pop()] - live
        live |= found
        stack += found
    return {
        index: NumberState(is_final, {target: chars for target, chars in steps.items() if target in live})
        for index, (is_final, steps) in automaton.items()
        if index in live
    }
