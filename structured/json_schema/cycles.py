"""Finds a reference that leads back to itself with no value between, which no validator could ever finish."""

from collections.abc import Iterator

from surefoot.errors import GrammarError
from surefoot.structured.json_schema.document import Subschema
from surefoot.structured.json_schema.keywords import DEPENDENCIES, REFERENCES, keywords_in_force


class CycleCheck:
    """Visits each subschema of one document at most once."""

    def __init__(self) -> None:
        self._cleared: set[Subschema] = set()

    def check(self, start: Subschema) -> None:
        """Raises `GrammarError` if the schemas that apply to the same value as `start` form a cycle."""
        if start in self._cleared:
            return
        path = {start: _applied_in_place(start)}  # ordered, so it is the stack of a depth-first search
        while path:
            subschema = next(reversed(path))
            inner = next(path[subschema], None)
            if inner is None:
                path.popitem()
                self._cleared.add(subschema)
            elif inner in path:
                raise GrammarError(
                    f"the schema's reference at {subschema.pointer} leads back to itself through {inner.pointer}, with "
                    "no value between; remove it, or give a parent that lists its children a 'discriminator'"
                )
            elif inner not in self._cleared:
                path[inner] = _applied_in_place(inner)


def _applied_in_place(subschema: Subschema) -> Iterator[Subschema]:
    schema = subschema.contents
    for keyword in keywords_in_force(subschema, as_intended=False):
        if keyword in ("allOf", "anyOf", "oneOf"):
            yield from subschema.children(keyword)
        elif keyword == "not":
            yield subschema.child(keyword)
        elif keyword == "if" and ("then" in schema or "else" in schema):
            yield from (subschema.child(part) for part in ("if", "then", "else") if part in schema)
        elif keyword in DEPENDENCIES:
            yield from (
                subschema.child(keyword, key) for key, each in schema[keyword].items() if isinstance(each, dict)
            )
        elif keyword in REFERENCES:
            try:
                yield subschema.resolve(keyword)
            except GrammarError:
                continue  # it is reported if the reference turns out to matter
