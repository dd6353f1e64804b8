"""Computes masks for arguments that are not JSON, from the masks of the tool's JSON grammar.

A token is allowed if the JSON that it stands for is. That JSON is often another text, as a line break in a string is
`\\n`. So the grammar is compiled for a vocabulary with extra tokens for those texts, and a mask is a table look-up.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.structured.matching.grammar_matcher import GrammarMatcher, Verdict
from surefoot.structured.tokens.bitmask import Mask, packed, unpacked
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.tools.argument_reader import NEEDS_ESCAPE, ArgumentReader, Translation, escaped
from surefoot.structured.tools.argument_syntax import Place, Rules, argument_syntax
from surefoot.structured.tools.boundary_tokens import BoundaryTokens
from surefoot.structured.tools.formats import ArgumentFormat, CallFormat, write_calls
from surefoot.structured.work_limit import checkpoint

_CACHED_TABLES = 2048
_CACHED_TEXT_TABLES = 64
_START_BYTES = 2  # a quote and a letter rule out most texts at once
# Their places are those that most arguments pass through.
_SAMPLE_ARGUMENTS = {"a": "b", "c": ["d"], "e": {"f": "g"}}

Flags = NDArray[np.bool_]
Readings = Iterable[tuple[int, bytes]]
"""Tokens, each with JSON that it may stand for. A token may come several times."""


class _Table(NamedTuple):
    """The JSON that some tokens stand for at one position. A token is allowed if any of its JSON is."""

    tokens: NDArray[np.intp]  # [pairs]
    json_tokens: NDArray[np.intp]  # [pairs], in the JSON grammar's vocabulary
    unlisted: dict[bytes, dict[bytes, list[int]]]  # JSON that is no token, by its start
    free: list[int]  # tokens that stand for nothing


class _MarkupTable(NamedTuple):
    """How the tokens that hold markup read at one position. Any other is ordinary text, or is forbidden."""

    tokens: NDArray[np.intp]
    table: _Table
    past_end: dict[bytes, list[int]]  # those that run on past the arguments, by the bytes that follow


class _TextTable(NamedTuple):
    """How tokens read within a key or a string. All that are not `changed` stand for themselves."""

    changed: NDArray[np.intp]
    table: _Table  # for those whose JSON does not depend on the position
    with_moves: list[int]  # the others


class ArgumentMasks:
    """Computes the masks for one format and one model, and keeps the tables that they are read from.

    `model_vocabulary` still has the format's tokens as special ones.
    """

    def __init__(self, form: ArgumentFormat, tokens: BoundaryTokens, model_vocabulary: Vocabulary) -> None:
        self._token_bytes = tokens.vocabulary.grammar_bytes
        self._index = tokens.index
        self._markup_tokens = tokens.markup_tokens
        self._cached_markup_table = functools.lru_cache(_CACHED_TABLES)(self._make_markup_table)
        self._text_table = functools.lru_cache(_CACHED_TEXT_TABLES)(self._make_text_table)
        self._escaped = self._index.containing(NEEDS_ESCAPE)

        usual_readers = _usual_readers(form)
        markup = {self._token_bytes[token] for token in self._markup_tokens}
        extra = sorted({*self._common_json(usual_readers), *markup}.difference(model_vocabulary.grammar_bytes))
        self.json_vocabulary = Vocabulary([*model_vocabulary.token_bytes, *extra], model_vocabulary.special_ids)
        """What the tools' schemas must be compiled for."""
        self._json_ids = {raw: token for token, raw in enumerate(self.json_vocabulary.grammar_bytes) if raw}
        for reader in usual_readers:  # here, off the engine's thread
            self._markup_table(reader)

    def compute(self, reader: ArgumentReader, matcher: GrammarMatcher) -> tuple[Mask, dict[bytes, list[int]]]:
        """Returns the mask, less the tokens that run on past the arguments, and those by the bytes that follow.

        `matcher` has read the JSON so far, and is left there.
        """
        allowed = np.zeros(len(self._token_bytes), np.bool_)
        past_end: dict[bytes, list[int]] = {}
        as_text = reader.as_text()
        if as_text is not None and matcher.consume_bytes(as_text.json):
            try:
                past_end = self._allow_text(as_text.reader, matcher, allowed)
            finally:
                matcher.rollback(1)
        if as_text is None or as_text.reader != reader:
            markup = self._markup_table(reader)
            allowed[markup.tokens] = False
            self._allow(markup.table, self._json_flags(matcher), matcher, allowed)
            past_end = {rest: [*past_end.get(rest, ()), *more] for rest, more in (past_end | markup.past_end).items()}
        return packed(allowed), past_end

    def _allow_text(self, reader: ArgumentReader, matcher: GrammarMatcher, allowed: Flags) -> dict[bytes, list[int]]:
        """Fills in `allowed` for a position in a key or a string, with nothing held."""
        json_flags = self._json_flags(matcher)
        text_table = self._text_table(reader.rules, reader.place is Place.SPACED_KEY)
        markup = self._markup_table(reader)
        allowed[:] = json_flags[: len(allowed)]
        allowed[text_table.changed] = False
        self._allow(text_table.table, json_flags, matcher, allowed)
        self._allow(markup.table, json_flags, matcher, allowed)
        return markup.past_end

    def _allow(self, table: _Table, json_flags: Flags, matcher: GrammarMatcher, allowed: Flags) -> None:
        """Allows the table's tokens that stand for JSON which the matcher allows. `json_flags` is its mask."""

        def fits(json: bytes) -> bool:
            token = self._json_ids.get(json)
            return matcher.check_bytes(json) is not Verdict.REFUSED if token is None else bool(json_flags[token])

        allowed[table.tokens[json_flags[table.json_tokens]]] = True
        allowed[table.free] = True
        for start, tokens_by_json in table.unlisted.items():
            if fits(start[:1]) and fits(start):
                for json, tokens in tokens_by_json.items():
                    if fits(json):
                        allowed[tokens] = True

    def _json_flags(self, matcher: GrammarMatcher) -> Flags:
        mask = matcher.compute_mask().mask
        if matcher.failure is not None:
            raise RuntimeError(matcher.failure)
        return unpacked(mask, self.json_vocabulary.size)

    # The tables.

    def _make_text_table(self, rules: Rules, skips_space: bool) -> _TextTable:
        readings, with_moves = self._text_readings(rules, skips_space)
        changed = np.array([*(token for token, _ in readings), *with_moves], np.intp)
        return _TextTable(changed, self._table(readings), with_moves)

    def _text_readings(self, rules: Rules, skips_space: bool) -> tuple[list[tuple[int, bytes]], list[int]]:
        """The readings of the tokens that do not simply stand for themselves, and the tokens that hold a move."""
        first_bytes = sorted({text[:1] for text in rules.texts})
        touching = set(self._index.containing(re.compile(b"|".join(map(re.escape, first_bytes)))))
        spaced = self._index.starting_with(b" ") if skips_space else ()
        readings = []
        with_moves = []
        for token in {*touching, *self._escaped, *self._markup_tokens, *spaced}:
            checkpoint()
            raw = self._token_bytes[token]
            raw = raw.removeprefix(b" ") if skips_space else raw
            start = next(rules.starts_at_end(raw), b"") if token in touching else b""
            if len(start) > 1 or start == b"\\" or (token in touching and rules.pattern.search(raw)):
                with_moves.append(token)
                continue
            readings.append((token, escaped(raw)))
            if start:  # its last byte may also begin the markup that ends the text
                readings.append((token, escaped(raw[:-1]) + b'"'))
        return readings, with_moves

    def _markup_table(self, reader: ArgumentReader) -> _MarkupTable:
        # Within a value, all tools share a table. Their types matter again only two tags and a key later, which is
        # further than any token reaches.
        if reader.syntax.is_typed_by_schema and not reader.held and reader.place in (Place.STRING, Place.LITERAL):
            reader = reader._replace(syntax=argument_syntax(reader.syntax.form))
        return self._cached_markup_table(reader)

    def _make_markup_table(self, reader: ArgumentReader) -> _MarkupTable:
        as_text = reader.as_text()
        if as_text is not None and as_text.reader == reader:
            tokens = self._text_table(reader.rules, reader.place is Place.SPACED_KEY).with_moves
        else:
            tokens = list(self._walk(reader, as_text, b""))
        past_end: defaultdict[bytes, list[int]] = defaultdict(list)
        table = self._table(self._readings(reader, tokens, past_end))
        return _MarkupTable(np.array(tokens, np.intp), table, dict(past_end))

    def _walk(self, reader: ArgumentReader, as_text: Translation | None, start: bytes) -> Iterator[int]:
        """The tokens that start with `start`, short of those that the format forbids or that read as `as_text` says."""
        for text in self._index.extensions(start):
            checkpoint()
            step = reader.read(text)
            plain = as_text and _read_after(as_text, text)
            if step == plain:  # and so it is for all that start with this text
                continue
            if step is None or step.reader.place is Place.END:
                yield from self._index.starting_with(text)
            else:
                yield from self._index.with_text(text)
                yield from self._walk(reader, as_text, text)

    def _readings(
        self, reader: ArgumentReader, tokens: Iterable[int], past_end: defaultdict[bytes, list[int]]
    ) -> Readings:
        """The tokens' readings at a position. Those that run on past the arguments go to `past_end` instead."""
        for token in tokens:
            checkpoint()
            step = reader.read(self._token_bytes[token])
            if step is not None and step.rest:
                past_end[step.rest].append(token)
            elif step is not None:
                yield from ((token, step.json + held) for held in set(step.reader.readings()))

    def _table(self, readings: Readings) -> _Table:
        pairs = []
        unlisted: dict[bytes, dict[bytes, list[int]]] = {}
        free = []
        for token, json in readings:
            if not json:
                free.append(token)
            elif json in self._json_ids:
                pairs.append((token, self._json_ids[json]))
            else:
                unlisted.setdefault(json[:_START_BYTES], {}).setdefault(json, []).append(token)
        tokens, json_tokens = np.array(pairs, np.intp).reshape(-1, 2).T
        return _Table(tokens, json_tokens, unlisted, free)

    def _common_json(self, readers: Iterable[ArgumentReader]) -> set[bytes]:
        """The JSON that tokens stand for in the usual places. Any other is checked one text at a time."""
        texts: set[bytes] = set()
        for reader in readers:
            tokens: Iterable[int] = self._walk(reader, reader.as_text(), b"")
            if reader.is_in_text:
                readings, tokens = self._text_readings(reader.rules, reader.place is Place.SPACED_KEY)
                texts.update(json for _, json in readings)
            texts.update(json for _, json in self._readings(reader, tokens, defaultdict(list)))
        return texts - {b""}


def _read_after(first: Translation, text: bytes) -> Translation | None:
    second = first.reader.read(text)
    return second and second._replace(json=first.json + second.json)


def _usual_readers(form: ArgumentFormat) -> set[ArgumentReader]:
    """The positions in a sample call at which nothing is held."""
    start = ArgumentReader(argument_syntax(form))
    sample = write_calls(CallFormat("", "", "", None, None, form), [("", _SAMPLE_ARGUMENTS)]).lstrip().encode()
    steps = (start.read(text[:end]) for text in (sample, sample.replace(b'"', b"'")) for end in range(len(text)))
    return {step.reader for step in steps if step is not None and not step.reader.held}
