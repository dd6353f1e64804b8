"""Learns how a model writes tool calls, from the text that its chat template renders for some made-up ones."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from surefoot.engine.inputs.probes import TAG
from surefoot.structured.tools.formats import CALL_ID, NAME, ArgumentFormat, CallFormat
from surefoot.structured.tools.parser import CallParser
from surefoot.structured.tools.reader import CallReader
from surefoot.structured.tools.syntax import CallSyntax
from surefoot.structured.tools.value_types import ArgumentTypes, ValueType

FIRST_TOOL = "probe_one"
SECOND_TOOL = "probe_two"
PROBE_IDS = ("probeid00", "probeid01")
PROBE_TYPES = {"probe_a": "number", "probe_b": "number", "probe_o": "object", "probe_s": "string", "probe_t": "string"}
"""The arguments of both tools. They are in alphabetical order, as some templates sort them."""

Call = tuple[str, Mapping[str, Any]]
RenderCalls = Callable[[Sequence[Call]], tuple[str, str]]
"""Returns what the model would write for the calls, and what then ends its turn. Both are empty if it cannot."""

_NUMBERS = {"probe_a": 7301, "probe_b": 7302}
_STRINGS = {"probe_s": "Probe S", "probe_t": "Probe T"}
_BACKSLASH = {"probe_s": "Probe\\S"}
_NESTED = {"probe_o": {"inner": ["x", True]}}
_AWKWARD = {"probe_a": -1.5, **_NESTED, "probe_s": "two\nlines", "probe_t": "01310"}
_JSON_NUMBERS = r'\{\s*"probe_a":\s*7301,\s*"probe_b":\s*7302\s*\}'
_ID_OR_INDEX = re.compile("|".join([*PROBE_IDS, r'(?<=[:"])\d(?=["<])']))
_UNCLOSED_TAG = re.compile(r"<[^<>]*\Z")


def learn_call_format(render_calls: RenderCalls) -> CallFormat | None:
    """Returns None unless the calls follow a pattern that `CallFormat` can describe, and that reads back exactly."""
    text, end_of_turn = render_calls([(FIRST_TOOL, _NUMBERS)])
    opening, name, rest = _with_placeholders(text, FIRST_TOOL).partition(NAME)
    if not name or not opening or opening[0].isalnum():  # a bare word could as well start an answer
        return None
    form = CallFormat(opening, "", "", None, _trigger(opening), end_of_turn=end_of_turn)
    in_json = re.fullmatch(f"(.*?){_JSON_NUMBERS}(.*)", rest, re.DOTALL)
    learnt = (
        form._replace(middle=in_json[1], closing=in_json[2]) if in_json else _with_arguments(form, rest, render_calls)
    )
    if learnt is None:
        return None
    learnt = learnt._replace(separator=_separator(learnt, text, render_calls))
    calls: list[Call] = [(FIRST_TOOL, _AWKWARD), (SECOND_TOOL, {})]
    replies = [calls] if learnt.separator else [[call] for call in calls]
    return learnt if all(_reads_back(learnt, reply, render_calls) for reply in replies) else None


def _with_placeholders(text: str, name: str) -> str:
    return _ID_OR_INDEX.sub(CALL_ID, text).replace(name, NAME)


def _trigger(opening: str) -> str | None:
    tag = TAG.match(opening) or _UNCLOSED_TAG.match(opening)
    return tag[0] if tag and CALL_ID not in tag[0] else None


def _with_arguments(form: CallFormat, after_name: str, render_calls: RenderCalls) -> CallFormat | None:
    """Completes the format of a template whose arguments are not JSON. `after_name` is its text for `_NUMBERS`."""

    def text_after_name(arguments: Mapping[str, Any]) -> str:
        text, _ = render_calls([(FIRST_TOOL, arguments)])
        return _with_placeholders(text, FIRST_TOOL).partition(NAME)[2]

    numbers = re.fullmatch(r"(.*?)probe_a(.+?)7301(.+?)probe_b(?:\2)7302(.+)", after_name, re.DOTALL)
    strings = re.search(r"probe_s(.+?)Probe S(.+?)probe_t", text_after_name(_STRINGS), re.DOTALL)
    if numbers is None or strings is None:
        return None
    before_key, assign, between, after_value = numbers.groups()

    # The arguments end with the tag or the bracket at which their last value's text parts from that of the others.
    shared = commonprefix([between, after_value])
    ending = re.match(r"[^>]*>" if "<" in between else ".", after_value[len(shared) :], re.DOTALL)
    if ending is None:
        return None
    last = shared + ending[0]
    closing = after_value.removeprefix(last)
    no_arguments = text_after_name({}).removesuffix(closing)
    middle = _UNCLOSED_TAG.sub("", commonprefix([before_key, no_arguments])).rstrip()
    arguments = ArgumentFormat(before_key[len(middle) :], assign, between, last, no_arguments[len(middle) :])
    if not arguments.empty.strip():
        return None

    string_assign, after_string = strings.groups()
    quote = after_string.removesuffix(between)
    if quote:
        arguments = arguments._replace(
            quote=quote,
            has_escapes="Probe\\\\S" in text_after_name(_BACKSLASH),
            has_bare_keys="{inner" in text_after_name(_NESTED),
        )
    elif string_assign != assign:
        arguments = arguments._replace(string_assign=string_assign)
    return form._replace(middle=middle, closing=closing, arguments=arguments)


def _separator(form: CallFormat, one_call: str, render_calls: RenderCalls) -> str | None:
    """The text between one call's arguments and the next call's name. None if a reply can hold only one call."""
    first_call = _ID_OR_INDEX.sub(CALL_ID, one_call).removesuffix(form.closing)
    two_calls, _ = render_calls([(FIRST_TOOL, _NUMBERS), (SECOND_TOOL, _NUMBERS)])
    before_name, name, _ = _ID_OR_INDEX.sub(CALL_ID, two_calls).partition(SECOND_TOOL)
    return before_name.removeprefix(first_call) if name and before_name.startswith(first_call) else None


def _reads_back(form: CallFormat, calls: Sequence[Call], render_calls: RenderCalls) -> bool:
    types = ArgumentTypes(tuple((key, ValueType(frozenset([name]))) for key, name in PROBE_TYPES.items()), None)
    syntax = CallSyntax(form, dict.fromkeys((FIRST_TOOL, SECOND_TOOL), types), True, True, None)
    text, _ = render_calls(calls)
    reader = CallReader.at_start(syntax).read(text.encode(), [])
    if reader is None or not reader.has_closed_calls:
        return False
    _, parsed = CallParser(syntax).push(text, is_last=True)
    try:
        return [(syntax.tool_names[call.tool_idx or 0], json.loads(call.arguments)) for call in parsed] == list(calls)
    except ValueError:
        return False
