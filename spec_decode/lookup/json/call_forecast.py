"""Predicts the next text of a reply that may call tools: the format's fixed text, and the arguments in its spelling."""

import re

from surefoot.spec_decode.lookup.json.follower import ReplyState
from surefoot.spec_decode.lookup.json.forecast import forecast
from surefoot.spec_decode.lookup.json.fragment import Fragment
from surefoot.spec_decode.lookup.json.prompt_values import PromptValues
from surefoot.spec_decode.lookup.json.state import JsonState
from surefoot.structured.tools.argument_reader import ArgumentReader
from surefoot.structured.tools.argument_syntax import Place
from surefoot.structured.tools.reader import CallPhase, CallReader

_JSON_FRAGMENTS_AHEAD = 4  # as many as one piece of markup may stand for, as in `": "`
_MAX_TOOLS_COUNTED = 4  # larger counts share one kind of evidence
_PLAIN_TEXT = re.compile(rb'[^"\\]*')


def forecast_reply(state: ReplyState, values: PromptValues) -> list[Fragment]:
    """Returns the ways to go on, the likeliest first."""
    reader = state.call_reader
    json_state = state.open_json
    if json_state is not None:
        choices = forecast(json_state, values)
        if reader is None or reader.arguments is None:
            return choices
        spelt = (_in_format(reader.arguments, _with_following(choice, json_state, values)) for choice in choices)
        return [fragment for fragment in spelt if fragment is not None] or _rest_of_markup(reader.arguments)
    if reader is None or state.is_in_reasoning or reader.phase in (CallPhase.ANSWER, CallPhase.ENDED):
        return []
    if reader.phase is CallPhase.TEXT and reader.held:
        return [Fragment(reader.syntax.trigger[len(reader.held) :], "rest of the trigger", prior=0.8)]
    return [] if reader.phase is CallPhase.TEXT and state.has_content else _fixed_text(reader)


def _fixed_text(reader: CallReader) -> list[Fragment]:
    """What the template would write from here, up to where the tools' names part."""
    position = reader.fixed
    node = position.node
    ahead = node.ahead.removeprefix(position.gap) if node.ahead.startswith(position.gap) else node.ahead.lstrip()
    for length, byte in enumerate(ahead):
        position = position.after(byte) or position
        if 0 < len(position.node.tools) < len(node.tools):
            if length == 0:
                return [Fragment(ahead, ("tool", min(len(node.tools), _MAX_TOOLS_COUNTED)), prior=1 / len(node.tools))]
            ahead = ahead[:length]
            break
    if not ahead:
        return []
    if node is reader.syntax.after_call.start.node:
        return [Fragment(ahead, "last call", prior=0.9)]
    if node is reader.syntax.before_first_call.start.node and not reader.is_calling:
        return [Fragment(ahead, "starts with a call", prior=0.5)]
    return [Fragment(ahead, "fixed text", prior=0.95)]


def _with_following(fragment: Fragment, state: JsonState, values: PromptValues) -> list[Fragment]:
    fragments = [fragment]
    while len(fragments) <= _JSON_FRAGMENTS_AHEAD:
        state = state.after(fragments[-1].text)
        following = forecast(state, values)
        if not following or not following[0].text:
            break
        fragments.append(following[0])
    return fragments


def _in_format(reader: ArgumentReader, fragments: list[Fragment]) -> Fragment | None:
    """The text that would stand for the start of these fragments of JSON."""
    form = reader.syntax.form
    if reader.place is Place.SPACED_KEY and form.between.endswith(" "):
        return Fragment(b" ")
    if not reader.is_in_text and (form.has_bare_keys or not reader.brackets):  # the format has its own whitespace
        fragments = [fragment for fragment in fragments if not fragment.text.isspace()] or fragments
    json = b"".join(fragment.text for fragment in fragments)

    as_text = reader.as_text()
    if as_text is not None and not reader.held and json.startswith(as_text.json):
        first = (
            fragments[0] if len(fragments[0].text) > len(as_text.json) else _joined(fragments, len(as_text.json) + 1)
        )
        plain = _PLAIN_TEXT.match(first.text, len(as_text.json))
        if plain and plain[0]:
            return first._replace(text=plain[0])

    # Of the texts that agree with the forecast, the first that it covers, or else the first.
    if reader.is_in_text or not reader.brackets:
        json = json.replace(b" ", b"")
    moves = [(text, step.json.replace(b" ", b"") or step.json) for text, step in reader.completions() if step.json]
    covered = [(text, meaning) for text, meaning in moves if json.startswith(meaning)]
    agreeing = covered or [(text, meaning) for text, meaning in moves if meaning.startswith(json)]
    if not agreeing:
        return None
    text, meaning = agreeing[0]
    return _joined(fragments, len(meaning))._replace(text=text)


def _joined(fragments: list[Fragment], length: int) -> Fragment:
    """One fragment for the first ones that have so many bytes. It is as doubtful as all of them."""
    joined = fragments[0]
    for text, evidence, prior, _ in fragments[1:]:
        if len(joined.text) >= length:
            break
        joined = Fragment(joined.text + text, joined.evidence or evidence, joined.prior * prior, joined.source)
    return joined


def _rest_of_markup(reader: ArgumentReader) -> list[Fragment]:
    """Where the JSON was expected to go otherwise, the markup that has been begun is likely to be finished."""
    rest = next((text for text, _ in reader.completions()), None) if reader.held else None
    return [] if rest is None else [Fragment(rest, "rest of the markup", prior=0.8)]
