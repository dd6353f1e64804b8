"""Finds a reference that leads back to itself with no value between, which no validator could ever finish."""

import contextlib
from collections.abc import Iterator

from surefoot.errors import GrammarError
from surefoot.structured.json_schema.document import Subschema
from surefoot.structured.json_schema.keywords import DEPENDENCIES, REFERENCES, keywords_in_force
from surefoot.structured.json_schema.predicates import Polarity, Requirement


class CycleCheck:
    """Visits each requirement of one document at most once."""

    def __init__(self) -> None:
        self._cleared: set[Requirement] = set()

    def check(self, start: Requirement) -> None:
        """Raises `GrammarError` if the schemas that apply to the same value as `start` form a cycle."""
        if start in self._cleared:
            return
        path = {start: _applied_in_place(start)}  # ordered, so it is the stack of a depth-first search
        while path:
            outer = next(reversed(path))
            inner = next(path[outer], None)
            if inner is None:
                path.popitem()
                self._cleared.add(outer)
            elif inner in path:
                raise GrammarError(
                    f"the schema's reference at {outer.subschema.pointer} leads back to itself through "
                    f"{inner.subschema.pointer}, with no value between; remove it, or give a parent that lists its "
                    "children a 'discriminator'"
                )
            elif inner not in self._cleared:
                path[inner] = _applied_in_place(inner)


def _applied_in_place(requirement: Requirement) -> Iterator[Requirement]:
    """Their polarity says only whether keywords of other drafts count, which they do not in a `not` or a condition."""
    subschema, polarity = requirement
    for keyword in keywords_in_force(subschema, as_intended=polarity is Polarity.VALID_AS_INTENDED):
        for inner in _subschemas_under(subschema, keyword):
            is_tested = keyword in ("not", "if") and inner is subschema.child(keyword)
            yield Requirement(inner, Polarity.VALID if is_tested else polarity)


def _subschemas_under(subschema: Subschema, keyword: str) -> list[Subschema]:
    schema = subschema.contents
    if keyword in ("allOf", "anyOf", "oneOf"):
        return subschema.children(keyword)
    if keyword == "not":
        return [subschema.child(keyword)]
    if keyword == "if" and ("then" in schema or "else" in schema):
        return [subschema.child(part) for part in ("if", "then", "else") if part in schema]
    if keyword in DEPENDENCIES:
        return [subschema.child(keyword, key) for key, each in schema[keyword].items() if isinstance(each, dict)]
    if keyword in REFERENCES:
        with contextlib.suppress(GrammarError):  # it is reported if the reference turns out to matter
            return [subschema.resolve(keyword)]
    return []
