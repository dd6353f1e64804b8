"""The calls that one request allows: a model's format, applied to the request's tools."""

from collections.abc import Mapping
from os.path import commonprefix

from surefoot.structured.constraint import ConstraintKind
from surefoot.structured.tools.argument_reader import ArgumentReader
from surefoot.structured.tools.argument_syntax import argument_syntax
from surefoot.structured.tools.fixed_text import FixedTexts
from surefoot.structured.tools.formats import NAME, CallFormat, is_sure_opening, mention_pattern, spellings
from surefoot.structured.tools.value_types import ArgumentTypes


class CallSyntax:
    """The fixed texts before and between calls, and where each tool's arguments start.

    `tools` has the types of each tool's arguments, by its name. `answer_kind` is the kind of constraint on a reply that
    calls no tool, or None if such a reply is free text. With `allows_mentions`, prose may name the trigger.
    """

    def __init__(
        self,
        call_format: CallFormat,
        tools: Mapping[str, ArgumentTypes],
        is_required: bool,
        is_parallel: bool,
        answer_kind: ConstraintKind | None,
        allows_mentions: bool = True,
    ) -> None:
        self.tool_names = list(tools)
        self.is_required = is_required
        self.allows_mentions = allows_mentions
        self.mention = mention_pattern(call_format)
        self.answer_kind = answer_kind
        self.answers_in_json = answer_kind == "json"
        self.trigger = (call_format.trigger or "").encode()
        self.before_first_call = FixedTexts()
        self.after_call = FixedTexts()

        forms = spellings(call_format)
        for form in forms:
            self.after_call.add_closing(form.closing, form.end_of_turn)
        has_leading_gap = is_required or answer_kind is None  # otherwise a leading space would rule out the answer
        for tool_idx, name in enumerate(tools):
            for form in forms:
                after_name = form.middle + _lead(form)
                self.before_first_call.add_prefix(form.opening + NAME + after_name, name, tool_idx, has_leading_gap)
                if form.separator and is_parallel:
                    self.after_call.add_prefix(form.separator + NAME + after_name, name, tool_idx)
        for form in filter(is_sure_opening, forms if answer_kind is None else ()):
            self.before_first_call.mark_sure(form.opening, has_leading_gap)
        if call_format.separator and is_parallel:
            self.after_call.mark_optional(self.trigger)

        self.argument_starts: list[ArgumentReader | None] = [None] * len(tools)
        """For each tool, the reader at the end of its prefix. None for JSON."""
        if call_format.arguments is not None:
            followers = "".join(map(chr, self.after_call.start.node.children))
            for tool_idx, types in enumerate(tools.values()):
                start = ArgumentReader(argument_syntax(call_format.arguments, types, followers))
                after_lead = start.read(_lead(call_format).lstrip().encode())
                self.argument_starts[tool_idx] = after_lead and after_lead.reader


def _lead(call_format: CallFormat) -> str:
    """The start of the arguments that belongs to a call's prefix, so that no tool's prefix starts with another's."""
    form = call_format.arguments
    if form is None:
        return "{"
    shared = commonprefix([form.first.lstrip(), form.empty.lstrip()])
    return form.first.removesuffix(form.first.lstrip()) + shared[:1]
