"""Reads `x-guidance`, in which a `%json` schema gives llguidance's options for how its value is written."""

from typing import Any

from surefoot.errors import GrammarError
from surefoot.structured.constraint import JsonStyle
from surefoot.structured.regex import patterns

_PATTERN_OPTIONS = ("item_separator", "key_separator", "whitespace_pattern")
_ALL_ESCAPES = 'nrbtf\\"u'
# `lenient` and `coerce_one_of` only let llguidance compile a schema that it cannot enforce. We enforce it or refuse it.
_OPTION_TYPES = {
    **dict.fromkeys((*_PATTERN_OPTIONS, "json_allowed_escapes"), str),
    **dict.fromkeys(("whitespace_flexible", "json_allow_general_unicode_escapes", "lenient", "coerce_one_of"), bool),
}


def apply_options(options: Any, style: JsonStyle, line: int) -> JsonStyle:
    """The style with the options applied. Raises `GrammarError` if one is unknown or malformed."""
    if not isinstance(options, dict):
        raise GrammarError(f"x-guidance, in %json on line {line}, is not an object; remove it")
    options = {option: value for option, value in options.items() if value is not None}
    for option, value in options.items():
        if problem := _problem_with(option, value):
            raise GrammarError(f"x-guidance's {option[:60]!r}, in %json on line {line}, {problem}")
    style = style._replace(**{option: options[option] for option in _PATTERN_OPTIONS if option in options})
    if not options.get("whitespace_flexible", True):
        style = style._replace(max_whitespace=0)
    escapes = options.get("json_allowed_escapes", _ALL_ESCAPES)
    return style._replace(banned_escapes="".join(letter for letter in _ALL_ESCAPES if letter not in escapes))


def _problem_with(option: str, value: Any) -> str | None:
    if option not in _OPTION_TYPES:
        return "is not an option; remove it"
    if not isinstance(value, _OPTION_TYPES[option]):
        return f"is malformed; give {'a string' if _OPTION_TYPES[option] is str else 'true or false'}"
    if option in _PATTERN_OPTIONS:
        try:
            if patterns.fullmatch_regex(value).shortest_match is None:
                return "matches no text; correct it"
        except (patterns.InvalidPatternError, patterns.UnsupportedPatternError) as error:
            return f"is not a pattern that can be enforced ({error}); correct it"
    return None
