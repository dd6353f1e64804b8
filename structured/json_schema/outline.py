"""What a schema's values are likely to look like. It serves guesses only, so it may be rough, and it is small."""

from collections.abc import Sequence
from typing import NamedTuple

from surefoot.structured.json_schema.shapes import ArrayShape, ObjectShape, Scalar, Shape, Shapes
from surefoot.structured.regex.regex import Regex

_MOST_LITERALS = 64


class Key(NamedTuple):
    spelling: bytes  # quotes included
    value: int
    required: bool


class Sketch(NamedTuple):
    """One value. The default knows nothing."""

    openers: bytes = b""  # how it may start, literals aside: {, [, " or, for any number, 0
    literals: tuple[bytes, ...] = ()
    keys: tuple[Key, ...] = ()
    other_value: int | None = None  # of a key that is not named; None if there can be no such key
    items: tuple[int, ...] = ()  # the last stands for all later ones
    least_items: int = 0
    most_items: int | None = None


Outline = Sequence[Sketch]
"""By the value's number, 0 being the whole reply."""


def outline_of(shapes: Shapes) -> Outline:
    return [_sketch(own) for own in shapes.of_value]


def _sketch(shapes: Sequence[Shape]) -> Sketch:
    """Alternatives are merged: the keys of all objects, and the items of the first array."""
    objects = [shape for shape in shapes if isinstance(shape, ObjectShape)]
    array = next((shape for shape in shapes if isinstance(shape, ArrayShape)), None)
    openers, literals = b"{" * bool(objects) + b"[" * bool(array), []
    for spelling in (shape.spelling for shape in shapes if isinstance(shape, Scalar)):
        for part in spelling.parts if spelling.op == "either" else (spelling,):
            if part.op == "text" and (spelling.is_literals or not part.args[0][-1:].isdigit()):
                literals.append(part.args[0].encode(errors="replace"))
            elif (opener := b'"' if _is_quoted(part) else b"0") not in openers:
                openers += opener
    keys: dict[str, Key] = {}
    for entry in (entry for shape in objects for entry in shape.named if entry.key.op == "text"):
        text = entry.key.args[0]
        keys.setdefault(text, Key(text.encode(errors="replace"), entry.value, entry.required and len(objects) == 1))
    return Sketch(
        openers,
        tuple(sorted(literals[:_MOST_LITERALS], reverse=True)),
        tuple(keys.values()),
        next((entry.value for shape in objects for entry in shape.others), None),
        *(() if array is None else (tuple(slot[0].value for slot in array.slots if slot), array.least, array.most)),
    )


def _is_quoted(regex: Regex) -> bool:
    while regex.parts:
        regex = regex.parts[0]
    return regex.op == "text" and regex.args[0].startswith('"')
