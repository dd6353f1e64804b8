"""Validates a finished reply with `jsonschema`, as a last check that is independent of the grammar."""

import copy
import json
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import jsonschema
import referencing
from jsonschema.exceptions import best_match

from surefoot.errors import one_line
from surefoot.structured.json_schema.check_budget import CheckBudget
from surefoot.structured.json_schema.check_keywords import BoundedKeywords
from surefoot.structured.json_schema.drafts import DRAFTS, declared_draft, specification_of
from surefoot.structured.json_schema.loose_syntax import is_nullable
from surefoot.structured.json_schema.pointers import json_pointer
from surefoot.structured.quotes.annotation import QUOTE_KEYWORD
from surefoot.structured.quotes.source import Source


class BoundedValidators:
    """Makes jsonschema's validators, in classes that spend from one budget in every keyword and every subschema."""

    def __init__(self, budget: CheckBudget) -> None:
        self.budget = budget
        self._keywords = BoundedKeywords(budget).by_name
        self._classes: dict[str, Any] = {}
        self.source: Source | None = None
        """That of the check in progress."""

    def make(self, draft: str, schema: Any, resolver: Any) -> Any:
        if draft not in self._classes:
            self._classes[draft] = self._make_class(draft)
        return self._classes[draft](schema, _resolver=resolver)

    def _make_class(self, draft: str) -> Any:
        standard = DRAFTS[draft]
        keywords = {name: self._bounded(self._keywords.get(name, check)) for name, check in standard.VALIDATORS.items()}
        keywords[QUOTE_KEYWORD] = self._bounded(self._check_quote)
        extended = jsonschema.validators.extend(standard, keywords)  # type: ignore[no-untyped-call]

        def evolve(validator: Any, schema: Any, _resolver: Any = None) -> Any:
            # At a `$schema`, jsonschema's own method would switch to one of its own classes, which have no limit.
            return self.make(declared_draft(schema) or draft, schema, _resolver or validator._resolver)

        # The schemas `true` and `false` have no keyword that would take a step.
        extended.descend = self._after_a_step(extended.descend)
        extended.iter_errors = self._after_a_step(extended.iter_errors)
        extended.evolve = evolve
        return extended

    def _check_quote(self, _validator: Any, is_quote: Any, instance: Any, _schema: Any) -> Iterator[Exception]:
        if is_quote is True and isinstance(instance, str) and self.source and self.source.find(instance) is None:
            yield jsonschema.ValidationError(f"{instance!r} is not a span of the source")

    def _after_a_step(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def stepping(*arguments: Any, **options: Any) -> Any:
            self.budget.step()
            return method(*arguments, **options)

        return stepping

    def _bounded(self, check: Callable[..., Any]) -> Callable[..., Any]:
        def bounded(validator: Any, argument: Any, instance: Any, schema: Any) -> Iterator[Exception]:
            self.budget.step()
            if instance is None and is_nullable(schema):
                return
            for error in check(validator, argument, instance, schema) or ():
                self.budget.step()
                yield error

        return bounded


class _PerThread(threading.local):
    """Checks on one thread hold up the same streams, so they share a budget."""

    def __init__(self) -> None:
        self.validators = BoundedValidators(CheckBudget())


_PER_THREAD = _PerThread()


class SchemaValidator:
    def __init__(self, schema: Any, draft: str) -> None:
        self._source: Source | None = None
        self._schema = schema
        self._draft = draft
        self._resolver = _root_resolver(schema, draft)

    def with_source(self, source: Source) -> "SchemaValidator":
        """A validator that also checks quotes."""
        bound = copy.copy(self)
        bound._source = source
        return bound

    def validate(self, text: str, validators: BoundedValidators | None = None) -> str | None:
        """Why `text` does not fit the schema. None if it fits, or if that cannot be decided within the time limit."""
        return first_problem(((self, json.loads(each)) for each in [text]), validators)

    def iter_errors(self, value: Any, validators: BoundedValidators) -> Iterator[Any]:
        validators.source = self._source
        try:
            yield from validators.make(self._draft, self._schema, self._resolver).iter_errors(value)
        finally:
            validators.source = None


def first_problem(
    values: Iterable[tuple[SchemaValidator, Any]], validators: BoundedValidators | None = None
) -> str | None:
    """Validates each value against its schema, all within one time limit. `values` may parse them as it goes."""
    validators = validators or _PER_THREAD.validators
    try:
        with validators.budget.spending():
            errors = (error for schema, value in values for error in schema.iter_errors(value, validators))
            error = best_match(islice(errors, 1))
    except json.JSONDecodeError as error:
        return one_line(error)
    except Exception:
        return None  # the grammar has accepted the text, and that stands
    return None if error is None else f"{one_line(error.message)} at {json_pointer('#', *error.absolute_path)}"


def _root_resolver(schema: Any, draft: str) -> Any:
    """A resolver that has found the schema's ids and anchors. Otherwise each reference to one would search anew."""
    resource = specification_of(draft).create_resource(schema)
    try:
        uri = resource.id() or ""
        return referencing.Registry().with_resource(uri, resource).crawl().resolver(uri)
    except (AttributeError, TypeError, ValueError):  # the search trips on some schemas; pointers still work
        return referencing.Registry().resolver_with_root(referencing.Specification.OPAQUE.create_resource(schema))
