"""Keeps one sequence's evidence as it is generated, and reports its fields when it ends."""

from collections.abc import Mapping, Sequence
from typing import Any

from surefoot.engine.fields.documents import Document
from surefoot.engine.fields.evidence import TokenEvidence
from surefoot.engine.fields.json_layout import JsonLayout, ValueSpan
from surefoot.engine.fields.nulling import is_within, nullable_values, with_nulls
from surefoot.engine.fields.scoring import PlacedToken, Scorer
from surefoot.engine.fields.sharing import shared_confidences
from surefoot.engine.outputs import FieldReport
from surefoot.errors import OptionError
from surefoot.structured.constraint import Constraint
from surefoot.structured.quotes.spans import Quotes
from surefoot.structured.tools.tool_set import ToolSet


class FieldRecorder:
    """Places each token of the answer in its text. Reasoning has no place there, and is not kept."""

    def __init__(self, min_confidence: float | None) -> None:
        self._min_confidence = min_confidence
        self._tokens: list[PlacedToken] = []
        self._num_bytes = 0

    @property
    def may_change_text(self) -> bool:
        """Whether the answer is not final until it has ended, so that a stream must hold it back."""
        return bool(self._min_confidence)

    def record(self, evidence: TokenEvidence, token_bytes: bytes, written: bytes) -> None:
        """Adds a token. `written` is what it added to the answer, which is nothing for a stop token."""
        if written and written.lstrip() != token_bytes.lstrip():  # it also ended the reasoning
            evidence = evidence._replace(rivals=(), forbidden=None)
        start = self._num_bytes
        self._num_bytes += len(written)
        if self._num_bytes:
            self._tokens.append(PlacedToken(start, max(self._num_bytes, start + 1), evidence))

    def report(
        self,
        text: bytes,
        num_given: int,
        documents: Sequence[Document],
        has_ended: bool,
        token_bytes: Sequence[bytes],
        quotes: Quotes | None,
    ) -> tuple[bytes, dict[str, FieldReport]]:
        """Returns the answer with its doubtful values nulled, and its fields.

        The first `num_given` bytes of `text` came from the prompt. `has_ended` says that a stop token followed it.
        """
        tokens = [PlacedToken(start + num_given, end + num_given, evidence) for start, end, evidence in self._tokens]
        fields: dict[str, FieldReport] = {}
        all_nulled: list[ValueSpan] = []
        for document in documents:
            layout = JsonLayout(text, document.start, has_ended)
            root = layout.root
            if root is None:
                continue
            scorer = Scorer(layout, tokens, token_bytes)
            confidences = {value: scorer.confidence(value) for value in _reported_values(root, num_given)}
            spans = {}
            if quotes is not None:
                spans = quotes.spans(text[root.start : root.end].decode(), document.tool_name)
                confidences |= shared_confidences(confidences, spans, quotes.source)
            doubtful = [value for value, confidence in confidences.items() if self._is_doubtful(confidence)]
            nulled = _values_to_null(text, root, doubtful, num_given, document)
            all_nulled += nulled

            overridden = scorer.overridden_values(root)
            is_null = set(nulled)
            for value, confidence in confidences.items():
                if not is_within(value, is_null):
                    fields[document.pointer + value.pointer] = FieldReport(
                        confidence=confidence,
                        overridden=value in overridden or not value.is_complete,
                        span=None if value in is_null else spans.get(value.pointer),
                        doubtful=self._is_doubtful(confidence),
                    )
        return with_nulls(text, all_nulled, 0, len(text)), fields

    def _is_doubtful(self, confidence: float) -> bool:
        return self._min_confidence is not None and confidence < self._min_confidence


def new_recorder(structured_outputs: Mapping[str, Any] | None, tool_set: ToolSet | None) -> FieldRecorder | None:
    """A recorder for one sequence, if its request asks for fields."""
    given = {
        name: value for name, value in (structured_outputs or {}).items() if name in ("return_fields", "min_confidence")
    }
    if not given:
        return None
    options = Constraint(json_object=True, **given)
    if not options.return_fields and options.min_confidence is None:
        return None
    if tool_set is not None and tool_set.call_format.arguments is not None:
        raise OptionError(
            "return_fields and min_confidence need a tool's arguments in JSON, and this model writes them in a form "
            'of its own; leave them out, or set tool_choice to "none" and give the schema as json'
        )
    return FieldRecorder(options.min_confidence)


def _reported_values(root: ValueSpan, num_given: int) -> list[ValueSpan]:
    """All that the model wrote any of, but for an object at the root, which is the record and not a field of it."""
    values = [value for value in root.descendants() if value.end > num_given]
    return [value for value in values if value is not root or root.first_byte != b"{"]


def _values_to_null(
    text: bytes, root: ValueSpan, doubtful: Sequence[ValueSpan], num_given: int, document: Document
) -> list[ValueSpan]:
    candidates = [value for value in doubtful if value.start >= num_given and value.first_byte != b"n"]
    if not candidates or not root.is_complete or document.validator is None:
        return []
    return nullable_values(text, root, candidates, document.validator)
