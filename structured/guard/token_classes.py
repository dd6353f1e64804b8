"""Groups a mask's tokens into classes that a parser state cannot tell apart, so that the guard tries one of each.

A token is split into a stem, which is its whole characters before any unescaped quote, and a suffix, which is the rest.
Inside a string or a key, the stem is the part that cannot end it.
"""

import codecs
import functools
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from itertools import count

import numpy as np
from numpy.typing import NDArray

from surefoot.structured.guard import utf8
from surefoot.structured.guard.cache import BoundedCache
from surefoot.structured.guard.stem_runner import ProductState, StemRunner
from surefoot.structured.regex.regex import Regex, partition_alphabet
from surefoot.structured.tokens.bitmask import Mask, packed, unpacked

_MAX_TOKENS_GROUPED_SINGLY = 600  # beyond this many, running the whole vocabulary with numpy is quicker
_CACHED_SMALL_GROUPINGS = 512
_CACHED_LARGE_GROUPINGS = 64
_CACHED_MASKS = 512

_STEM = re.compile(rb'(?:[^"\\]|\\.?)*', re.DOTALL)
_PUNCTUATION_SUFFIX = re.compile(rb'"[,:\[\]{}]*"?')
_WHITESPACE = b" \t\r\n"
_SERIALS = count()


class Scope(IntEnum):
    """Which tokens of a mask are to be checked. Those of the first five are each a class of their own."""

    EACH = auto()
    ENTERING_FROM_OUTSIDE = auto()  # outside quotes, those that open a container and go on into it
    ENTERING_FROM_INSIDE = auto()  # the same, inside quotes
    WITH_QUOTE = auto()
    ALL_AFTER_BACKSLASH = auto()  # here, only those with a quote are
    PUNCTUATION = auto()  # outside quotes, those with more than whitespace and part of a number or literal
    PUNCTUATION_BEFORE_TEXT = auto()  # the same, less those that only start a string
    ALL_BEFORE_TEXT = auto()  # outside quotes, all but those that only start a string
    ALL_OUTSIDE = auto()
    CLOSING = auto()  # inside quotes, those that end the string or key
    ALL_INSIDE = auto()


@dataclass(frozen=True, eq=False)
class Grouping:
    """The classes of the tokens that one mask has in one scope."""

    classes: list[Sequence[int]]  # each has its longest stem first, being the least likely to repeat an item or key
    closing_by_stem: dict[str, list[int]]  # the tokens that end a string or key
    serial: int = field(default_factory=_SERIALS.__next__)  # stands for it in caches, which must not keep it alive


class TokenClasses:
    """Tables for one vocabulary, which every schema shares."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._size = len(token_bytes)
        self._stems, suffixes = zip(*map(_split_token, token_bytes), strict=True)
        self._runner = StemRunner(self._stems)
        self.max_stem_length = self._runner.max_stem_length
        self._max_token_bytes = max(map(len, token_bytes))
        self._tokens_by_bytes: dict[bytes, list[int]] = {}
        for token, data in enumerate(token_bytes):
            self._tokens_by_bytes.setdefault(data, []).append(token)

        self.missing_bytes = [utf8.num_missing_bytes(suffix) if suffix else 0 for suffix in suffixes]
        """[vocab]. For a token whose suffix is an unfinished character, how many bytes that lacks."""
        self._outside_ids = _class_ids(map(_without_whitespace, token_bytes))
        suffix_keys = list(map(_suffix_key, token_bytes, suffixes))
        self._suffix_ids = _class_ids(suffix_keys)
        # The same, but with one class for all unfinished characters that lack equally many bytes.
        self._coarse_suffix_ids = _class_ids(
            missing or key for missing, key in zip(self.missing_bytes, suffix_keys, strict=True)
        )
        self._is_closing = np.array([suffix.startswith(b'"') for suffix in suffixes])
        self._has_quote = _matching(rb'"', token_bytes)
        has_punctuation = _matching(rb'[",:\[\]{}]', token_bytes)
        starts_string = _matching(rb'^[\s:]*"(?:[^"\\]|\\[^u"]|\\$)*$', token_bytes)
        self.two_key_tokens = np.flatnonzero(_matching(rb'".*,\s*".*"', token_bytes)).tolist()
        """The tokens that may end a key, and then write another one in full."""
        self._scope_masks = {
            Scope.ENTERING_FROM_OUTSIDE: packed(_matching(rb"[\[{]\s*\S", token_bytes)),
            Scope.ENTERING_FROM_INSIDE: packed(_matching(rb'".*[\[{]\s*\S', token_bytes)),
            Scope.WITH_QUOTE: packed(self._has_quote),
            Scope.PUNCTUATION: packed(has_punctuation),
            Scope.PUNCTUATION_BEFORE_TEXT: packed(has_punctuation & ~starts_string),
            Scope.ALL_BEFORE_TEXT: packed(~starts_string),
            # Free text may or may not take \u escapes, so those are checked too.
            Scope.CLOSING: packed(_matching(rb'"|\\u[0-9a-fA-F]', token_bytes)),
        }

        self.max_brackets = max(map(_num_opened, token_bytes))
        """The most containers that one token can open."""
        self.max_value_bytes = max((_value_bytes(data) for data in token_bytes), default=0)
        """The most bytes that one token can add to a key or an item that it ends."""

        self._small_groupings = BoundedCache[Grouping](_CACHED_SMALL_GROUPINGS)
        self._large_groupings = BoundedCache[Grouping](_CACHED_LARGE_GROUPINGS)
        self._masks = BoundedCache[Mask](_CACHED_MASKS)
        self._inside_ids = functools.lru_cache(_CACHED_LARGE_GROUPINGS)(self._compute_inside_ids)

    def prefixes_of(self, data: bytes) -> Iterator[int]:
        """The tokens that `data` starts with."""
        for end in range(1, min(len(data), self._max_token_bytes) + 1):
            yield from self._tokens_by_bytes.get(data[:end], ())

    def group(self, mask: Mask, scope: Scope, regexes: ProductState) -> Grouping:
        """The classes of the mask's tokens in the scope. Inside quotes, their stems lead to the same derivatives."""
        if scope in self._scope_masks:
            mask = mask & self._scope_masks[scope]
        key = mask.tobytes(), scope, regexes
        grouping = self._small_groupings.get(key) or self._large_groupings.get(key)
        if grouping is None:
            flags = unpacked(mask, self._size)
            is_inside = scope is Scope.ALL_INSIDE or scope is Scope.ALL_AFTER_BACKSLASH
            if is_inside and np.count_nonzero(flags) > _MAX_TOKENS_GROUPED_SINGLY:
                grouping = self._group_many(flags, scope, regexes)
                self._large_groupings.put(key, grouping)
            else:
                grouping = self._group_few(np.flatnonzero(flags).tolist(), scope, regexes)
                self._small_groupings.put(key, grouping)
        return grouping

    def all_but(
        self, grouping: Grouping, classes: tuple[int, ...], tokens: tuple[int, ...], spared: tuple[int, ...]
    ) -> Mask:
        """A shared mask without these classes, given by index, and without `tokens`, but with the `spared` tokens."""
        key = grouping.serial, classes, tokens, spared
        mask = self._masks.get(key)
        if mask is None:
            flags = np.ones(self._size, np.bool_)
            for index in classes:
                flags[grouping.classes[index]] = False
            flags[list(tokens)] = False
            flags[list(spared)] = True
            mask = packed(flags)
            self._masks.put(key, mask)
        return mask

    def _group_few(self, tokens: list[int], scope: Scope, regexes: ProductState) -> Grouping:
        after_stem = functools.cache(functools.partial(_derivatives, regexes))
        classes: dict[Hashable, list[int]] = {}
        key: Hashable
        for token in sorted(tokens, key=lambda token: -len(self._stems[token])):
            if scope <= Scope.ALL_AFTER_BACKSLASH:
                key = token
            elif scope <= Scope.ALL_OUTSIDE:
                key = self._outside_ids.item(token)
            else:
                key = after_stem(self._stems[token]), self._suffix_ids.item(token)
            classes.setdefault(key, []).append(token)
        return Grouping(list(classes.values()), self._closing_by_stem(tokens) if scope >= Scope.CLOSING else {})

    def _group_many(self, flags: NDArray[np.bool_], scope: Scope, regexes: ProductState) -> Grouping:
        longest_first = self._runner.longest_first
        tokens = longest_first[flags[longest_first]].astype(np.int32)
        class_ids = self._inside_ids(regexes)[tokens]
        if scope is Scope.ALL_AFTER_BACKSLASH:  # stems were split as if no backslash came before them
            class_ids = np.where(self._has_quote[tokens], -1 - tokens, class_ids)
        order = np.argsort(class_ids, kind="stable")
        classes = np.split(tokens[order], np.flatnonzero(np.diff(class_ids[order])) + 1)
        closing = np.flatnonzero(flags & self._is_closing).tolist()
        return Grouping(list(classes), self._closing_by_stem(closing))  # type: ignore[arg-type]

    def _closing_by_stem(self, tokens: list[int]) -> dict[str, list[int]]:
        by_stem: dict[str, list[int]] = {}
        for token in tokens:
            if self._is_closing.item(token):
                by_stem.setdefault(self._stems[token], []).append(token)
        return by_stem

    def _compute_inside_ids(self, regexes: ProductState) -> NDArray[np.int64]:
        """[vocab]. Tokens share an id if their stems lead to the same derivatives, and their suffixes are alike."""
        state_ids = {regexes: 0}
        end_states = self._runner.run(state_ids)
        # Which character is unfinished matters only in a state that tells characters beyond ASCII apart.
        is_uniform = np.array([all(map(_treats_non_ascii_alike, state)) for state in state_ids])
        suffix_ids = np.where(is_uniform[end_states], self._coarse_suffix_ids, self._suffix_ids)
        return end_states.astype(np.int64) * self._size + suffix_ids


def _class_ids(keys: Iterable[Hashable]) -> NDArray[np.int32]:
    """Numbers the keys so that equal keys get equal ids."""
    ids: dict[Hashable, int] = {}
    return np.array([ids.setdefault(key, len(ids)) for key in keys], np.int32)


def _split_token(data: bytes) -> tuple[str, bytes]:
    """The token's stem and suffix."""
    match = _STEM.match(data) if b'"' in data else None
    try:
        stem, num_decoded = codecs.utf_8_decode(match[0] if match else data, "strict", False)
    except UnicodeDecodeError:
        return "", data
    return stem, data[num_decoded:]


def _without_whitespace(data: bytes) -> bytes:
    """Text from outside quotes, less the whitespace before its first quote. A space that may end a number stays."""
    outside, quote, rest = data.partition(b'"')
    may_end_scalar = (
        not quote and outside != outside.rstrip(_WHITESPACE) and not outside.rstrip().endswith((b",", b":"))
    )
    return outside.translate(None, _WHITESPACE) + quote + rest + (b" " if may_end_scalar else b"")


def _suffix_key(data: bytes, suffix: bytes) -> Hashable:
    """Equal for suffixes that act alike after any stem. One that writes another value might repeat its own stem."""
    if not suffix.startswith(b'"'):
        return suffix
    key = b'"' + _without_whitespace(suffix[1:]).rstrip(b" ")
    is_punctuation = _PUNCTUATION_SUFFIX.fullmatch(key) and not suffix[1:].partition(b'"')[2]
    return key if is_punctuation else (data,)


def _num_opened(data: bytes) -> int:
    """How many brackets the token may open. A brace counts only where JSON may have one."""
    return data.count(b"[") + len(re.findall(rb"(?<!\{)\{", data)) if b"[" in data or b"{" in data else 0


def _value_bytes(data: bytes) -> int:
    return len(data.translate(None, b"\t\r\n").strip()) if re.search(rb'[",\]}]', data) else 0


def _matching(pattern: bytes, token_bytes: Sequence[bytes]) -> NDArray[np.bool_]:
    search = re.compile(pattern, re.DOTALL).search
    return np.array([search(data) is not None for data in token_bytes])


def _derivatives(regexes: ProductState, text: str) -> ProductState:
    return tuple([functools.reduce(Regex.derivative, text, regex) for regex in regexes])


def _treats_non_ascii_alike(regex: Regex) -> bool:
    """Whether every character beyond ASCII has the same derivative."""
    non_ascii_sets = [ranges for ranges in partition_alphabet(regex.first_classes) if ranges[-1][1] > 0x7F]
    return len({regex.derivative(chr(ranges[0][0])) for ranges in non_ascii_sets}) == 1
