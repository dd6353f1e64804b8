"""What text is likely to come next in a JSON reply, by its schema, its layout so far and its prompt."""

from surefoot.spec_decode.lookup.json.cursor import Cursor, Frame, Phase
from surefoot.spec_decode.lookup.json.prompt_values import Piece, PromptValues
from surefoot.structured.json_schema.outline import Key


def forecast(cursor: Cursor, values: PromptValues) -> list[Piece]:
    """The ways to go on, the likeliest first. None are known at the start of a free value, or at the end."""
    match cursor.phase:
        case Phase.COLON:
            return [Piece(b":")]
        case Phase.KEY:
            return _before_key(cursor)
        case Phase.REST_OF_KEY:
            return _rest_of_key(cursor)
        case Phase.VALUE:
            return _before_value(cursor, values)
        case Phase.COMMA:
            return _after_value(cursor)
    return _rest_of_value(cursor, values)


def _gap(cursor: Cursor, wanted: bytes, evidence: str, prior: float) -> list[Piece]:
    """What is missing of the whitespace that is expected."""
    rest = wanted[len(cursor.text) :] if wanted.startswith(cursor.text) else b""
    return [Piece(rest, evidence, prior)] if rest else []


def _before_member(cursor: Cursor) -> list[Piece]:
    frame, layout = cursor.frames[-1], cursor.layout
    line = b"\n" + layout.indent * len(cursor.frames)
    if frame.breaks is not None:
        return _gap(cursor, line if frame.breaks else layout.space, "the same gap", 0.98)
    is_flat = frame.is_array and cursor.value.openers[:1] not in (b"{", b"[")
    breaks = layout.breaks_arrays if is_flat else layout.breaks_objects
    if len(cursor.frames) == 1 or cursor.text:  # a token that is only the bracket mostly ends its line
        breaks = True
    return _gap(cursor, line if breaks else b"", "first gap in an array" if is_flat else "first gap", 0.8)


def _keys_left(frame: Frame) -> list[Key]:
    """Those after the last one written, then any required ones that it skipped."""
    keys, written = frame.sketch.keys, set(frame.keys)
    after = next((at + 1 for at, key in enumerate(keys) if frame.keys[-1:] == (key.spelling,)), 0)
    return [key for key in (*keys[after:], *(k for k in keys[:after] if k.required)) if key.spelling not in written]


def _before_key(cursor: Cursor) -> list[Piece]:
    frame = cursor.frames[-1]
    if not frame.members and not frame.sketch.keys and frame.sketch.openers and frame.sketch.other_value is None:
        return [Piece(b"}")]
    return _before_member(cursor) or [Piece(b'"')]


def _rest_of_key(cursor: Cursor) -> list[Piece]:
    fitting = [key for key in _keys_left(cursor.frames[-1]) if key.spelling.startswith(cursor.text)]
    if not fitting:
        return [Piece(b'"', "end of an unknown key", 0.4)] if len(cursor.text) > 1 else []
    rest = fitting[0].spelling[len(cursor.text) :]
    if fitting[0].required:
        return [Piece(rest, "required key", 0.98)]
    is_sure = len(fitting) == 1 or len(cursor.text) > 1
    return [Piece(rest, ("optional key", is_sure), 0.96 if is_sure else 0.8)]


def _before_value(cursor: Cursor, values: PromptValues) -> list[Piece]:
    sketch, frames = cursor.value, cursor.frames
    if frames and frames[-1].is_array:
        gap = _before_member(cursor)
    else:
        gap = _gap(cursor, cursor.layout.space, "gap after a colon", 0.98) if frames else []
    if gap:
        return gap
    is_only = len(sketch.openers) + bool(sketch.literals) == 1
    if sketch.openers[:1] == b"0":
        return [piece] if (piece := values.rest_of_number(b"", cursor.last_value)) else []
    if sketch.openers[:1] == b"[":  # its token may take in the start of the first item
        return [Piece(b"[", ("array", is_only), 0.8 if is_only else 0.5)]
    if sketch.openers:
        return [Piece(sketch.openers[:1])] if is_only else [Piece(sketch.openers[:1], "one of several types", 0.6)]
    if sketch.literals and all(literal.startswith(b'"') for literal in sketch.literals):
        return [Piece(b'"')]
    return _rest_of_literal(b"", sketch.literals, values)


def _rest_of_literal(text: bytes, literals: tuple[bytes, ...], values: PromptValues) -> list[Piece]:
    fitting = [literal for literal in literals if literal.startswith(text) and literal != text]
    if len(fitting) <= 1:
        return [Piece(literal[len(text) :], "the only literal", 0.97) for literal in fitting]
    if b"true" in fitting:  # a prompt that has these words is quoting a schema
        return [Piece(b"true", "a boolean", 0.6)]
    literal, is_named = values.likeliest(fitting)
    return [Piece(literal[len(text) :], ("literal", is_named, min(len(fitting), 3)), 0.6 if is_named else 0.45)]


def _rest_of_value(cursor: Cursor, values: PromptValues) -> list[Piece]:
    text, literals = cursor.text, cursor.value.literals
    if pieces := _rest_of_literal(text, literals or (b"true", b"false", b"null"), values):
        return pieces
    if cursor.phase is Phase.REST_OF_STRING:
        in_array = bool(cursor.frames) and cursor.frames[-1].is_array
        return values.rest_of_string(text[1:], in_array) if text[1:] else []
    endings = _after_value(cursor._replace(text=b""))
    if text in literals or text[:1].isalpha():
        return endings
    piece = values.rest_of_number(text, cursor.last_value) or Piece(b"", "end of a number of its own", 0.4)
    if piece.text:
        return [piece]
    return [Piece(end.text, (piece.evidence, end.evidence), piece.prior * end.prior) for end in endings]


def _after_value(cursor: Cursor) -> list[Piece]:
    if not cursor.frames:
        return []
    frame, sketch = cursor.frames[-1], cursor.frames[-1].sketch
    line = b"\n" + cursor.layout.indent * (len(cursor.frames) - 1) if frame.breaks else b""
    close = (line[len(cursor.text) :] if line.startswith(cursor.text) else b"") + (b"]" if frame.is_array else b"}")
    if cursor.text:
        return [Piece(close, "bracket after a gap", 0.97)]
    evidence: object
    if frame.is_array:
        if frame.members < sketch.least_items or frame.members == sketch.most_items:
            return [Piece(b",") if frame.members < sketch.least_items else Piece(close, "full array", 0.97)]
        evidence, chance = ("items", min(frame.members, 4)), 0.75 if frame.members == 1 else 0.55
    elif left := _keys_left(frame):
        if any(key.required for key in left):
            return [Piece(b",")]
        evidence, chance = "optional keys left", 0.8
    elif sketch.keys and sketch.other_value is None:
        return [Piece(close, "full object", 0.97)]
    else:
        evidence, chance = ("other keys", bool(sketch.keys)), 0.1 if sketch.keys else 0.65
    pieces = [Piece(b",", ("more", evidence), chance), Piece(close, ("no more", evidence), 1 - chance)]
    return pieces if chance > 0.5 else pieces[::-1]
