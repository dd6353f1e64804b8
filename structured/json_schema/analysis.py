"""Takes a schema from its text to settled shapes and a grammar, or says where and why that cannot be done."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from surefoot.errors import GrammarError
from surefoot.structured.backends.interface import DeclinedError, Rules
from surefoot.structured.constraint import JsonStyle
from surefoot.structured.json_schema.document import Place, Schema, UnenforceableError, is_keyword
from surefoot.structured.json_schema.predicates import ASSERTIONS, Mode
from surefoot.structured.json_schema.pruning import settle
from surefoot.structured.json_schema.rules import json_rules
from surefoot.structured.json_schema.shape_builder import Shaper
from surefoot.structured.json_schema.shapes import Shapes
from surefoot.structured.notes import SchemaNote

Built = TypeVar("Built")


class Analysis(NamedTuple, Generic[Built]):
    schema: Schema  # less what was dropped
    shapes: Shapes
    notes: list[SchemaNote]
    built: Built


def analyse(
    text: str, style: JsonStyle, strict: bool, build: Callable[[Rules], Built], has_guard: bool = True
) -> Analysis[Built]:
    """`build` hands the rules to a back end. If that declines a pattern, it is refused or dropped like any keyword."""
    schema, dropped = Schema.checked(text), list[SchemaNote]()
    if style.declared_only and isinstance(schema.document, dict) and not _keywords(schema.root):
        for key in (key for key in schema.document if not is_keyword(key)):
            raise GrammarError(
                f"the schema would allow any value, as {key!r} is no keyword; give a JSON Schema, with 'type' and "
                "'properties', or true for any value"
            )
    while True:
        try:
            shaper = _settled(schema.root, style)
            if not shaper.shapes.samples[0]:
                raise _why_nothing_fits(schema.root, style, [])
            if not has_guard:
                _refuse_guarded(shaper)
            notes = [*dropped, *shaper.notes, *_never_generated(shaper)]
            return Analysis(
                schema,
                shaper.shapes,
                notes,
                _built(shaper, json_rules(schema, shaper.shapes, style.max_whitespace), build),
            )
        except UnenforceableError as error:
            if strict or error.keyword not in error.place.value:
                raise
            dropped.append(SchemaNote("dropped", error.keyword, error.place.pointer, error.why))
            _drop(error)
            schema = Schema(schema.document, schema.draft)
        except RecursionError:
            raise GrammarError(
                "a reference in the schema leads back to itself with no value between; correct it"
            ) from None


def _built(shaper: Shaper, rules: Rules, build: Callable[[Rules], Built]) -> Built:
    try:
        return build(rules)
    except DeclinedError as error:
        if error.terminal is None or (test := shaper.tests_behind.get(error.terminal)) is None:
            raise
        raise UnenforceableError(test.place, test.keyword, str(error)) from None


def _settled(root: Place, style: JsonStyle) -> Shaper:
    shaper = Shaper(root, style)
    settle(shaper.shapes)
    return shaper


def _drop(error: UnenforceableError) -> None:
    schema = error.place.value
    del schema[error.keyword]
    if error.keyword == "patternProperties":  # or the keys that it matched would fall to these
        schema.pop("additionalProperties", None)


def _refuse_guarded(shaper: Shaper) -> None:
    for value, shapes in enumerate(shaper.shapes.of_value):
        for keyword in filter(None, (shape.guarded for shape in shapes)):
            places = shaper.places_of(value)
            place = next((place for place in places if keyword in place.value), places[0])
            raise UnenforceableError(place, keyword, "it needs the guard, which does not run inside a structural tag")


def _never_generated(shaper: Shaper) -> list[SchemaNote]:
    empty = (shaper.claims_of(value) for value, samples in enumerate(shaper.shapes.samples) if not samples)
    places = (claims[0].place for claims in empty if len(claims) == 1 and claims[0].mode is Mode.ENFORCED)
    return [
        SchemaNote("narrowed", _keywords(place)[-1], place.pointer, "no value was found that fits, so it is left out")
        for place in places
        if place.value is not False
    ]


def _keywords(place: Place) -> list[str]:
    return [keyword for keyword in place.value if keyword in ASSERTIONS]


def _why_nothing_fits(place: Place, style: JsonStyle, trail: list[Place]) -> GrammarError:
    """Blames the innermost part that the schema needs and that has no instance of its own."""
    schema, why = place.value, "it is false"
    if place in trail:
        why = "it requires itself without end"
    elif isinstance(schema, dict):
        declared, required = schema.get("properties", {}), schema.get("required", ())
        needed = [place.child("properties", key) for key in required if key in declared]
        needed += [place.target("$ref")] if "$ref" in schema else []
        needed += place.children("allOf") if "allOf" in schema else []
        needed += [place.child("items")] if schema.get("minItems") and isinstance(schema.get("items"), dict) else []
        for part in needed:
            if not _settled(part, style).shapes.samples[0]:
                return _why_nothing_fits(part, style, [*trail, place])
        forbidden = [key for key in required if key not in declared and schema.get("additionalProperties") is False]
        why = f"none was found that meets {', '.join(map(repr, _keywords(place)))} together"
        if forbidden and "patternProperties" not in schema:
            why = f"it both requires and forbids {forbidden[0]!r}"
        elif "enum" in schema or "const" in schema:
            why = "none of its values meets its other keywords"
        elif schema.get("minimum", 0) > schema.get("maximum", float("inf")) and "minimum" in schema:
            why = "it has a minimum greater than maximum"
    return GrammarError(f"no value fits the schema at {place.pointer}: {why}; correct it")
