"""Guesses a JSON value from the prompt. It compares bytes, because a word has other tokens after a quote than after
a space, and it knows that a copy may end where a phrase does."""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_SEARCHED = 16_384  # bytes, from the end of the prompt
_TRIES = 8
_WORD = rb"[^\x00-/:-@[-`{-\x7f]"
# What may follow a copy so far, with the chance that the value takes it in.
_SEQUELS = {
    "word": (_WORD + b"+", 0.9),
    "joined": (rb"[-_/:@.,'+&]+" + _WORD + b"+", 0.85),
    "name": (rb" [A-Z0-9]" + _WORD + b"*", 0.75),
    "filler": (rb" (?:and|or|in|on|at|to|for|from|with|is|are|was|the|that|as|by|of|if)\b", 0.3),
    "next word": (rb" [(&]?" + _WORD + b"+", 0.55),
    "comma": (rb"[,;:] " + _WORD + b"+", 0.3),
    "sentence": (rb"[.?!] " + _WORD + b"+", 0.1),
    "mark": (rb'[^"\\\x00-\x1f]', 0.15),
}
_SEQUEL = re.compile(b"|".join(b"(%s)" % pattern for pattern, _ in _SEQUELS.values()))
_KINDS = list(_SEQUELS)
_IN_WORD = re.compile(_WORD)
_NUMBER = re.compile(rb"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?")


class Piece(NamedTuple):
    """Text that may come next."""

    text: bytes
    evidence: Hashable = None  # None if it is certain, given what comes before
    prior: float = 1.0
    source: str = "grammar"


class PromptValues:
    def __init__(self, prompt: bytes) -> None:
        self._prompt = prompt[-_SEARCHED:]
        self._lowered = self._prompt.lower()
        self._numbers = [(found.start(), found[0].replace(b",", b"")) for found in _NUMBER.finditer(self._prompt)]

    def _last_copy(self, text: bytes) -> int | None:
        """Where the last copy that begins a word ends. One in the same case comes first."""
        for prompt, wanted in ((self._prompt, text), (self._lowered, text.lower())):
            end = len(prompt)
            for _ in range(_TRIES):
                if (start := prompt.rfind(wanted, 0, end)) < 0:
                    break
                if not (start and _IN_WORD.match(prompt, start - 1)):
                    return start + len(text)
                end = start + len(text) - 1
        return None

    def rest_of_string(self, text: bytes, in_array: bool) -> list[Piece]:
        """`text` is its contents so far."""
        if (end := self._last_copy(text)) is None:
            return [Piece(b'"', "end of a string of its own", 0.3)]
        if (found := _SEQUEL.match(self._prompt, end)) is None or found.lastindex is None:
            return [Piece(b'"', "end of a copied line", 0.85)]
        kind = _KINDS[found.lastindex - 1]
        chance, evidence = _SEQUELS[kind][1], (kind, len(text) > 2, in_array)
        sure = 1 if len(text) > 2 else 0.7
        more = Piece(found[0], ("copy", evidence), sure * chance, "suffix")
        close = Piece(b'"', ("end of a copy", evidence), sure * (1 - chance) * 0.9)
        return [more, close] if chance > 0.5 else [close, more]

    def rest_of_number(self, text: bytes, last_value: bytes) -> Piece | None:
        """Values mostly come in the prompt's order, so a number after the last value is preferred. An empty piece
        says that the number is whole, and None that the prompt has none like it."""
        anchor = self._last_copy(last_value) if last_value else None
        fitting = [(start, number) for start, number in self._numbers if number.startswith(text)]
        later = [number for start, number in fitting if anchor is not None and start >= anchor]
        if not (later or (text and fitting)):
            return None
        number = later[0] if later else fitting[-1][1]
        is_alone = all(other == number for _, other in fitting)
        evidence = "number", min(len(text), 2), bool(later), is_alone, number == text
        prior = 0.9 if is_alone and text else 0.75 if text else 0.5
        return Piece(number[len(text) :], evidence, prior, "suffix" if number != text else "grammar")

    def likeliest(self, literals: Sequence[bytes]) -> tuple[bytes, bool]:
        """The literal that the prompt names last, and whether it names any."""
        ends = [self._last_copy(literal.strip(b'"')) or -1 for literal in literals]
        return literals[ends.index(max(ends))], max(ends) >= 0
