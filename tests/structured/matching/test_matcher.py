"""The parts of a matcher stay in step with each other, with no model or engine."""

import pytest

from surefoot.structured.compile.compiler import GrammarCompiler
from surefoot.structured.constraint import Constraint
from surefoot.structured.matcher import Matcher, MatcherOptions
from surefoot.structured.matching.roles import Role
from surefoot.structured.reasoning.marker_tokens import MarkerTokens
from surefoot.structured.reasoning.reader import ReasoningFormat, ReasoningPhase, ReasoningReader, ReasoningSyntax
from surefoot.structured.tokens.bitmask import allowed_tokens, full_mask, mask_words
from surefoot.structured.tokens.vocabulary import Vocabulary

STOP = 0
VOCABULARY = Vocabulary([b"", *(bytes([byte]) for byte in range(1, 128)), b'>{"', b">x"])
CROSSES_INTO_OBJECT = 128
CROSSES_INTO_X = 129
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}


def reasoning_options(**options):
    start = ReasoningReader(ReasoningSyntax(ReasoningFormat((), "</>")), ReasoningPhase.REASONING)
    markers = MarkerTokens(start, list(b"</>"), VOCABULARY.index)
    return MatcherOptions([STOP], VOCABULARY.minimal_tokenizer(), reasoning=markers, **options)


def report(matcher):
    token_mask = matcher.compute_mask()
    return allowed_tokens(token_mask.mask), token_mask.may_stop, matcher.role, matcher.is_reasoning


@pytest.mark.parametrize("close_within", [None, 14])
def test_a_rollback_across_the_marker_restores_every_part(close_within):
    job = Constraint(json=SCHEMA, on_length="close" if close_within else "truncate").job
    compiled = GrammarCompiler(VOCABULARY).submit(job, seconds=60).result()
    matcher = compiled.matcher(reasoning_options(close_within=close_within, exempts_structure=True))
    matcher.begin("h")
    reports = []
    for token in [*b"</", CROSSES_INTO_OBJECT, *b'a":"b"}']:
        reports.append(report(matcher))
        assert token in reports[-1][0]
        assert matcher.consume_token(token)
    assert matcher.compute_mask().may_stop
    assert CROSSES_INTO_X not in reports[2][0]
    assert {role for _, _, role, _ in reports} == set(Role) - {Role.ESCAPE}
    for expected in reversed(reports):
        matcher.rollback(1)
        assert report(matcher) == expected


class GivesUp:
    """A recognizer whose library fails on any token."""

    def compute_mask(self):
        return full_mask(mask_words(VOCABULARY.size + 1))

    def consume_token(self, token):
        raise RuntimeError("out of fuel")


def test_a_failure_inside_a_draft_is_reported_only_where_it_happened():
    matcher = Matcher(VOCABULARY, GivesUp(), None, reasoning_options())

    def consume(text):
        for token in text:
            assert matcher.consume_token(token)

    consume(b"</")
    assert not matcher.compute_mask().mask.any()  # the tokens that cross the marker were put to the recognizer
    matcher.rollback(2)
    assert matcher.failure is None
    consume(b"</")
    assert "out of fuel" in matcher.failure
    matcher.rollback(2)
    consume(b"hm")
    assert matcher.compute_mask().mask.any()
    assert matcher.failure is None
