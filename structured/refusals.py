"""Says where and why a schema's grammar does not admit a JSON text."""

from collections.abc import Callable, Mapping
from typing import Any

from surefoot.errors import SurefootError
from surefoot.structured.grammar import Grammar
from surefoot.structured.matching.json_position import JsonPosition

_CONTEXT_CHARS = 24
# Options that widen a grammar, each with what it means if one of them lets the text go further.
_WIDENINGS: tuple[tuple[dict[str, Any], str], ...] = (
    ({"key_order": "any"}, 'the keys are not in the schema\'s order; reorder them, or set {"key_order": "any"}'),
    (
        {"disable_additional_properties": False},
        'the schema does not declare this key or type; declare it, or set {"disable_additional_properties": false}',
    ),
    ({"max_digits": 100}, "the number has more digits than max_digits; raise that option"),
)


def explain_refusal(text: str, grammar: Grammar, recompile: Callable[[Mapping[str, Any]], Grammar]) -> str:
    """Why `grammar` does not admit the text. `recompile` gives the same schema's grammar with further options."""
    if problem := grammar.find_problem(text):
        return f"it is not valid: {problem}"
    length = grammar.admitted_length(text)
    position = JsonPosition().after(text[:length].encode(errors="surrogatepass"))
    before = text[max(0, length - _CONTEXT_CHARS) : length]
    after = text[length : length + _CONTEXT_CHARS]
    where = f"at {position.pointer()}, {after!r} cannot follow {before!r}"
    for options, reason in _WIDENINGS:
        try:
            if recompile(options).admitted_length(text) > length:
                return f"{where}: {reason}"
        except SurefootError:
            continue
    return f"{where}: values are not generated in this form; see the notes, and docs/json-schema.md"
