"""Decides whether a reply's reasoning is taken apart from its answer, and whether the prompt has opened it."""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from surefoot.engine.inputs.known_formats import THINK_FORMAT
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.errors import OptionError
from surefoot.sampling.params import SamplingParams
from surefoot.structured.reasoning.marker_tokens import MarkerTokens
from surefoot.structured.reasoning.reader import ReasoningFormat, ReasoningPhase, ReasoningReader, ReasoningSyntax
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.tools.formats import call_starts

_AUTO = "auto"
_MAX_END_CHARS = 1024
_PROMPT_TAIL_TOKENS = _MAX_END_CHARS * 4  # enough for any marker, at a token for each byte


@dataclass(frozen=True)
class ReasoningStart:
    """Sets up the reasoning of one model's requests. `is_default` is for an engine with a `reasoning_parser`."""

    tokenizer: PreTrainedTokenizerBase
    vocabulary: Vocabulary
    is_default: bool
    model_format: Callable[[], ReasoningFormat | None]  # for a prompt that is not a chat's

    def reader(self, prompt: EncodedPrompt, params: SamplingParams, is_constrained: bool) -> ReasoningReader | None:
        """The reader at the start of the reply, or None if all of the reply is its answer."""
        end = params.reasoning_end
        known = prompt.reasoning_format or (self.model_format() if end == _AUTO else None)
        if end is None and params.thinking_token_budget is not None:
            end = (known or THINK_FORMAT).end
        if end is None and known is None:
            return None
        continued = prompt.continued.encode(errors="replace")
        tail = self._bytes_of(prompt.token_ids[-_PROMPT_TAIL_TOKENS - len(continued) :])
        before_reply = tail.removesuffix(continued).decode(errors="replace")
        if end is None and known is not None and self._is_needed(known, prompt, before_reply, params, is_constrained):
            end = _AUTO
        if end is None or (end == _AUTO and known is None):
            return None
        if len(end) > _MAX_END_CHARS:
            raise OptionError(f"reasoning_end has {len(end)} characters; give at most {_MAX_END_CHARS}")

        form = _format_for(end, known, prompt.continued)
        phase = _first_phase(form, before_reply, skips_blank_lines=end == _AUTO)
        if phase is None:
            return None
        tools = prompt.tool_set
        starts = [] if tools is None else call_starts(tools.call_format, tools.schemas)
        must_call = tools is not None and tools.is_required
        return ReasoningReader(ReasoningSyntax(form, starts, must_call, is_verbatim=end != _AUTO), phase)

    def marker_tokens(self, reader: ReasoningReader) -> MarkerTokens:
        """What the masks need. The end is in the tokenizer's own tokens, if they spell it."""
        marker = reader.syntax.end
        end = marker.decode(errors="replace")
        canonical = self._encode(end)
        tokens = (
            canonical if self._bytes_of(canonical) == marker else self.vocabulary.minimal_tokenizer().encode(marker)
        )
        if tokens is None:
            raise OptionError(f"the model has no tokens for reasoning_end {end!r}; give the marker that it writes")
        return MarkerTokens(reader, tokens, self.vocabulary.index)

    def _is_needed(
        self,
        form: ReasoningFormat,
        prompt: EncodedPrompt,
        before_reply: str,
        params: SamplingParams,
        is_constrained: bool,
    ) -> bool:
        """Whether to take the reasoning apart although the request does not name its end."""
        if self.is_default or prompt.reasoning_effort is not None:
            return True
        if is_constrained and (form.answer_starts or _has_opened(form, before_reply)):
            return True
        # Without its markers, nobody could tell the reasoning from the answer later.
        return params.skip_special_tokens and not self.vocabulary.special_ids.isdisjoint(self._encode(form.end))

    def _encode(self, text: str) -> list[int]:
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return [token for token in tokens if token < self.vocabulary.size]

    def _bytes_of(self, tokens: list[int]) -> bytes:
        token_bytes = self.vocabulary.token_bytes
        return b"".join(token_bytes[token] for token in tokens)


def _format_for(end: str, known: ReasoningFormat | None, continued: str) -> ReasoningFormat:
    """The template's markers, if `end` asks for them. Otherwise it has no start, and the reply begins by reasoning."""
    if known is None or end.strip() not in (_AUTO, known.end):
        return ReasoningFormat((), end)
    if end == _AUTO:
        return known
    if continued and not known.answer_starts and not continued.lstrip().startswith(known.starts):
        return ReasoningFormat((), end)  # many templates open the block only for a new reply
    return known._replace(end=end)


def _has_opened(form: ReasoningFormat, before_reply: str) -> bool:
    return before_reply.rstrip().endswith(form.starts)


def _first_phase(form: ReasoningFormat, before_reply: str, skips_blank_lines: bool) -> ReasoningPhase | None:
    """None if the prompt has closed the reasoning, and nothing is left to skip."""
    if form.answer_starts and before_reply.endswith(form.answer_starts):
        return None
    if not form.answer_starts and before_reply.rstrip().endswith(form.end.rstrip() or form.end):
        return ReasoningPhase.CLOSED if skips_blank_lines and before_reply.endswith(form.end) else None
    if before_reply.endswith(form.starts):
        return ReasoningPhase.OPENED
    if not form.starts or _has_opened(form, before_reply):
        return ReasoningPhase.REASONING
    return ReasoningPhase.UNDECIDED
