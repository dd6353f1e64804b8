"""Awkward sources, and their spans by naive enumeration."""

import json
import unicodedata
from itertools import accumulate

import regex

QUOTE = {"type": "string", "x-quote": True}
PIECES = [
    *("a", "ab", "ab", "b1", "12", "7", "é", "e\u0301", "null", "서울", "n", "u0001"),
    *(" ", " ", " ", " ", "\n", "\r\n", "\t", "\x01", "\x7f", "\u00a0"),
    *('"', '"', "\\", "\\", ",", ".", ":", "}", "]", "-", "/"),
    *("北", "京", "北京", "。", "ー", "น้ำ", "😀", "😁", "👍🏽", "👩\u200d💻", "🇫🇷", "🇫"),
]
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI")


def random_source(rng, num_pieces):
    pieces = rng.sample(PIECES, 6)  # few, so that spans repeat and start alike
    return "".join(rng.choice([*pieces, " "]) for _ in range(num_pieces))


def _is_in_word(grapheme):
    char = grapheme[0]
    return (char.isalnum() or char == "_") and not unicodedata.name(char).startswith(_UNSPACED)


def all_spans(source):
    """Each text that may be quoted, with its first start and end."""
    graphemes = regex.findall(r"\X", source)
    cuts = [
        position
        for index, position in enumerate([0, *accumulate(map(len, graphemes))])
        if index in (0, len(graphemes)) or not (_is_in_word(graphemes[index - 1]) and _is_in_word(graphemes[index]))
    ]
    spans = {}
    for start in cuts:
        for end in cuts:
            text = source[start:end]
            if text and text == text.strip():
                spans.setdefault(text, (start, end))
    return spans


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def record(optional=(), **properties):
    required = [key for key in properties if key not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def or_null(schema):
    return {"anyOf": [schema, {"type": "null"}]}
