"""Predicts a JSON value by copying it from the prompt.

Unlike the suffix drafter, it compares bytes, because a word has other tokens after a quote than after a space. It
also knows that a copied value may end where a phrase of the prompt does.
"""

import copy
import re
from collections.abc import Sequence

from surefoot.spec_decode.lookup.json.fragment import Fragment
from surefoot.structured.quotes.source import Source

MAX_PROMPT_BYTES = 16_384  # to search, from the end of the prompt
_MAX_OCCURRENCES = 8  # to try, for one that begins a word
_MAX_EXTENSION_BYTES = 64
_MIN_RELIABLE_BYTES = 3  # a shorter string may match the prompt by chance
_MAX_DIGITS_COUNTED = 2  # longer numbers share one kind of evidence

_WORD_BYTE = rb"[^\x00-/:-@[-`{-\x7f]"  # a letter, a digit, or any byte outside ASCII
# What may follow the copied text in the prompt, and the chance that the value includes it. The first match counts.
_EXTENSIONS = {
    "word": (_WORD_BYTE + b"+", 0.9),
    "joined": (rb"[-_/:@.,'+&]+" + _WORD_BYTE + b"+", 0.85),
    "name": (rb" [A-Z0-9]" + _WORD_BYTE + b"*", 0.75),
    "filler": (rb" (?:and|or|in|on|at|to|for|from|with|is|are|was|the|that|as|by|of|if)\b", 0.3),
    "next word": (rb" [(&]?" + _WORD_BYTE + b"+", 0.55),
    "comma": (rb"[,;:] " + _WORD_BYTE + b"+", 0.3),
    "sentence": (rb"[.?!] " + _WORD_BYTE + b"+", 0.1),
    "mark": (rb'[^"\\\x00-\x1f]', 0.15),
}
_EXTENSION_KINDS = list(_EXTENSIONS)
_EXTENSION_PATTERN = re.compile(b"|".join(b"(%s)" % pattern for pattern, _ in _EXTENSIONS.values()))  # a group a kind
_WORD_BYTE_PATTERN = re.compile(_WORD_BYTE)
_NUMBER_PATTERN = re.compile(rb"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?")


class PromptValues:
    """Searches one prompt for strings, numbers and enum members."""

    def __init__(self, prompt: bytes) -> None:
        self._source: Source | None = None
        self._prompt = prompt[-MAX_PROMPT_BYTES:]
        self._lowercase_prompt = self._prompt.lower()
        # Each number's offset, and its text without thousands separators.
        self._numbers = [
            (match.start(), match[0].replace(b",", b"")) for match in _NUMBER_PATTERN.finditer(self._prompt)
        ]

    def with_source(self, source: Source | None) -> "PromptValues":
        """These values, with quotes copied from `source`. It may be of any length, and need not be in the prompt."""
        values = copy.copy(self)
        values._source = source
        return values

    def rest_of_quote(self, contents: bytes, in_array: bool) -> list[Fragment]:
        """The same as `rest_of_string`, along the source. There are none if the source lacks `contents`."""
        source = self._source
        end = None if source is None else _end_of_first_quote(source, contents)
        if source is None or end is None:
            return []
        next_end = source.next_end.item(end)
        if end < next_end <= len(source.json):
            return [Fragment(source.json[end:next_end], "rest of a quoted word", prior=0.9, source="suffix")]
        extension = _EXTENSION_PATTERN.match(source.json, end, end + _MAX_EXTENSION_BYTES)
        if extension is None or extension.lastindex is None:  # at an escape, or the end of the source
            close = Fragment(b'"', "end of a quoted line", prior=0.8)
            following = source.json[end : source.next_end.item(end + 1)]
            return [close, Fragment(following, "quoted escape", prior=0.2, source="suffix")] if following else [close]
        kind = _EXTENSION_KINDS[extension.lastindex - 1]
        _, extend_chance = _EXTENSIONS[kind]
        following = source.json[end : source.next_end.item(extension.end())]
        extend = Fragment(following, ("quote", kind, in_array), prior=extend_chance, source="suffix")
        close = Fragment(b'"', ("end of a quote", kind, in_array), prior=1 - extend_chance)
        return [extend, close] if extend_chance > 0.5 else [close, extend]

    def rest_of_string(self, contents: bytes, in_array: bool) -> list[Fragment]:
        """Returns the ways to go on from a string's `contents` so far, the likeliest first: to copy more, or to end."""
        end = self._end_of_last_occurrence(contents)
        if end is None:
            return [Fragment(b'"', "end of a string of its own", prior=0.3)]
        extension = _EXTENSION_PATTERN.match(self._prompt, end)
        if extension is None or extension.lastindex is None:
            return [Fragment(b'"', "end of a copied line", prior=0.85)]
        kind = _EXTENSION_KINDS[extension.lastindex - 1]
        _, extend_chance = _EXTENSIONS[kind]
        is_reliable = len(contents) >= _MIN_RELIABLE_BYTES
        copy_chance = 1 if is_reliable else 0.7  # that the string is a copy at all
        evidence = (kind, is_reliable, in_array)
        extend = Fragment(extension[0], ("copy", evidence), prior=copy_chance * extend_chance, source="suffix")
        close = Fragment(b'"', ("end of a copy", evidence), prior=copy_chance * (1 - extend_chance) * 0.9)
        return [extend, close] if extend_chance > 0.5 else [close, extend]

    def rest_of_number(self, text: bytes, last_value: bytes) -> Fragment | None:
        """Completes `text` to a number of the prompt. Values mostly come in the prompt's order, so the first number
        after `last_value` is preferred.

        An empty fragment means that the number is complete. None means that the prompt has no likely number.
        """
        last_value_end = self._end_of_last_occurrence(last_value) if last_value else None
        matching = [(start, number) for start, number in self._numbers if number.startswith(text)]
        later = [number for start, number in matching if last_value_end is not None and start >= last_value_end]
        if later:
            number = later[0]
        elif text and matching:
            _, number = matching[-1]
        else:
            return None
        is_unique = all(other == number for _, other in matching)
        is_complete = number == text
        evidence = ("number", min(len(text), _MAX_DIGITS_COUNTED), bool(later), is_unique, is_complete)
        prior_once_begun = 0.9 if is_unique else 0.75
        prior = prior_once_begun if text else 0.5
        return Fragment(number[len(text) :], evidence, prior, "grammar" if is_complete else "suffix")

    def last_mentioned(self, literals: Sequence[bytes]) -> tuple[bytes, bool]:
        """Returns the literal that the prompt mentions last, or else the first, and whether it mentions any."""
        ends = [self._end_of_last_occurrence(literal.strip(b'"')) or -1 for literal in literals]
        last_end = max(ends)
        return literals[ends.index(last_end)], last_end >= 0

    def _end_of_last_occurrence(self, text: bytes) -> int | None:
        """Finds the last occurrence of `text` that begins a word. Case is ignored only if there is no exact match."""
        for prompt, wanted in ((self._prompt, text), (self._lowercase_prompt, text.lower())):
            end = len(prompt)
            for _ in range(_MAX_OCCURRENCES):
                start = prompt.rfind(wanted, 0, end)
                if start < 0:
                    break
                if start == 0 or not _WORD_BYTE_PATTERN.match(prompt, start - 1):
                    return start + len(text)
                end = start + len(text) - 1
        return None


def _end_of_first_quote(source: Source, contents: bytes) -> int | None:
    """Where `contents` ends in the source's JSON, at its first occurrence that begins a word."""
    start = -1
    for _ in range(_MAX_OCCURRENCES):
        start = source.json.find(contents, start + 1)
        if start < 0:
            break
        if source.may_start_at(start):
            return start + len(contents)
    return None
