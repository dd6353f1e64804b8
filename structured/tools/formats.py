"""Describes how a model writes tool calls, as data, and writes calls in that way."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

NAME = "{name}"
"""Stands for the tool's name, where a format repeats it."""
CALL_ID = "{id}"
"""Stands for an id or an index that the model makes up. It is read and dropped."""

_ID_WITH_LABEL = re.compile(r', ?"id": ?"\{id\}"|\[CALL_ID\]\{id\}')
_TAG = re.compile(r"<[^<>]*>")
_NAME_KEY = '{"name": "'
_HARMONY_OPENING = " to=functions."


class ArgumentFormat(NamedTuple):
    """Arguments that are not JSON: `first` KEY `assign` VALUE (`between` KEY `assign` VALUE)* `last`, or `empty`.

    A value that is not a string is a JSON or Python literal.
    """

    first: str
    assign: str
    between: str
    last: str
    empty: str
    quote: str = ""  # around a string; with none, the schema says which values are strings
    has_escapes: bool = False  # whether a backslash in a string starts an escape
    string_assign: str | None = None  # takes the place of `assign` before a string, if the format marks those
    has_bare_keys: bool = False  # whether nested objects are written like the arguments, and not as JSON

    @property
    def closing_tag(self) -> str:
        """The tag that ends a string and has no escape, or else an empty text."""
        if self.has_bare_keys:
            return self.quote
        tag = None if self.quote else _TAG.search(self.between)
        return "" if tag is None else tag[0]


class CallFormat(NamedTuple):
    """How a model writes calls: `opening` NAME `middle` ARGUMENTS (`separator` NAME `middle` ARGUMENTS)* `closing`."""

    opening: str
    middle: str
    closing: str
    separator: str | None  # None if the model makes one call at a time
    trigger: str | None  # the start of `opening`, if that is a tag that ordinary text would not hold
    arguments: ArgumentFormat | None = None  # None for JSON
    end_of_turn: str = ""  # may follow `closing`. It is a stop token as a rule, but not every checkpoint says so.


def spellings(call_format: CallFormat) -> list[CallFormat]:
    """The format, and then the other ways in which models that were trained on it write a call."""
    forms = [_without_ids(call_format), call_format]
    if call_format.opening == _HARMONY_OPENING:
        for channel in ("<|channel|>commentary", "<|channel|>analysis"):
            for ending in ("<|constrain|>json<|message|>", "json<|message|>", "<|message|>"):
                forms.append(call_format._replace(opening=channel + _HARMONY_OPENING, middle=f" {ending}"))
                forms.append(call_format._replace(middle=f"{channel} {ending}"))
    elif call_format.opening == _NAME_KEY:  # Llama's, in which no tag marks a call
        for tag in ("", "<|python_tag|>"):
            for opening in (_NAME_KEY, '{"type": "function", "name": "'):
                for key in ("parameters", "arguments"):
                    forms.append(call_format._replace(opening=tag + opening, middle=f'", "{key}": '))
    return list(dict.fromkeys(forms))


def call_starts(call_format: CallFormat, names: Iterable[str]) -> list[str]:
    """The texts that surely start a call, even within reasoning: a tag, and all that follows it up to a tool's name."""
    if call_format.trigger is None or CALL_ID in call_format.opening:
        return []
    opening = call_format.opening
    on_one_line = opening.replace("\n", "")
    openings = dict.fromkeys([opening, on_one_line, opening.replace(": ", ":"), on_one_line.replace(": ", ":")])
    return [opening + name for name in names for opening in openings]


def is_sure_opening(call_format: CallFormat) -> bool:
    """Whether no answer could start with the opening, so that a model which has written it is making a call."""
    return call_format.opening.startswith(("<", " to="))


def mention_pattern(call_format: CallFormat) -> re.Pattern[bytes]:
    """Matches the text after the trigger which shows that the model is writing about it, and not making a call."""
    after_trigger = call_format.opening.removeprefix(call_format.trigger or "").lstrip()
    marks = "`'\".,;:)*?!<".replace(after_trigger[:1], "")
    return re.compile(b" [A-Za-z]|[%s]" % re.escape(marks.encode()))


def _without_ids(call_format: CallFormat) -> CallFormat:
    """Mistral's templates write each call's id, which its models may leave out."""
    return call_format._replace(
        middle=_ID_WITH_LABEL.sub("", call_format.middle),
        closing=_ID_WITH_LABEL.sub("", call_format.closing),
        separator=call_format.separator and _ID_WITH_LABEL.sub("", call_format.separator),
    )


def write_calls(call_format: CallFormat, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """The text of these calls, each a name and its arguments, for a chat template that cannot write them itself."""
    form = _without_ids(call_format)
    separator = form.separator or f"{form.closing}\n{form.opening}"
    text = ""
    for index, (name, arguments) in enumerate(calls):
        prefix = (separator if index else form.opening) + NAME + form.middle
        text += prefix.replace(CALL_ID, str(index)).replace(NAME, name) + _write_arguments(form.arguments, arguments)
    return text + form.closing


def _write_arguments(form: ArgumentFormat | None, arguments: Mapping[str, Any]) -> str:
    if form is None:
        return json.dumps(arguments, ensure_ascii=False)
    if not arguments:
        return form.empty
    members = []
    for key, value in arguments.items():
        if not isinstance(value, str):
            members.append(key + form.assign + _write_literal(form, value))
        elif form.has_escapes:
            members.append(key + form.assign + json.dumps(value, ensure_ascii=False))
        else:
            members.append(key + (form.string_assign or form.assign) + form.quote + value + form.quote)
    return form.first + form.between.join(members) + form.last


def _write_literal(form: ArgumentFormat, value: Any) -> str:
    if not form.has_bare_keys:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_write_literal(form, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_write_literal(form, item) for item in value) + "]"
    return form.quote + value + form.quote if isinstance(value, str) else json.dumps(value)
