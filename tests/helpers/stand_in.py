"""A stand-in for a model, which writes a given text through the engine's masks and parsers. It needs no weights."""

import copy
import json
import re
from typing import NamedTuple

from surefoot import SamplingParams
from surefoot.engine.config import EngineConfig
from surefoot.engine.core.output_processor import append_outputs
from surefoot.engine.inputs.processor import InputProcessor
from surefoot.engine.inputs.reply_parser import ReplyParser, with_new_calls
from surefoot.engine.worker.step_output import StepOutput
from surefoot.structured.compile.compiler import GrammarCompiler
from surefoot.structured.tokens.bitmask import allows
from surefoot.structured.tokens.vocabulary import Vocabulary
from tests.helpers import tiny

# The tokens that the families' generation configs stop on.
STOP_TOKENS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<turn|>", "<|tool_response>", "<|call|>", "<|return|>"),
    *("<|eot|>", "</assistant>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<end_of_turn>"),
)
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^<>\s]*>|<[^<>\s]*\|>|\[/?[A-Z_]{4,}\]")
_ORDINARY_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "</arg_value>")


class ForbiddenError(Exception):
    """A mask forbade the script's next token. The argument is the text that was written before it."""


class Reply(NamedTuple):
    content: str
    reasoning: str
    calls: list  # of (name, arguments)


def tokenizer_for(texts, size=700):
    """A tokenizer with the texts' tags as tokens, and with merges that cross any boundary within the texts."""
    pieces = [text[start : start + 7] for text in sorted(texts) for start in range(0, len(text), 3)]
    tokenizer = tiny.byte_tokenizer(size, pieces, split=False)
    special = {*STOP_TOKENS, *(token for text in texts for token in _SPECIAL_TOKEN.findall(text))}
    tokenizer.add_special_tokens({"additional_special_tokens": sorted(special - {"</s>"})})
    tokenizer.add_tokens([tag for tag in _ORDINARY_TAGS if tag != "</think>"])
    return tokenizer


class StandIn:
    """Stands in for all the models that have one tokenizer, which then share their compiled grammars."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary.of(tokenizer, len(tokenizer))
        self._compiler = GrammarCompiler(self.vocabulary)
        self._stop_ids = frozenset(tokenizer.convert_tokens_to_ids(list(STOP_TOKENS)))

    def with_template(self, template, **options):
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = template
        processor = InputProcessor(EngineConfig(**options), tokenizer, self.vocabulary, self._stop_ids, 1 << 16, 0)
        vars(processor)["compiler"] = self._compiler
        return Model(processor)


class Model:
    def __init__(self, processor):
        self.processor = processor
        self.tokenizer = processor.tokenizer

    def prompt(self, messages, **chat_options):
        return self.processor.chat_encoder.encode(messages, None, **chat_options).text

    def start(self, messages=None, params=None, **chat_options):
        """A sequence that is ready for its first token."""
        params = SamplingParams(**params or {})
        prompt = self.processor.chat_encoder.encode(messages or tiny.user("Go"), params, **chat_options)
        [seq] = self.processor.process(prompt, params).attach_matchers(None)
        if seq.request.error is not None:
            raise seq.request.error
        return seq

    def write(self, script, messages=None, params=None, by_bytes=False, **chat_options):
        """Writes the script and stops, or raises `ForbiddenError`. The reply is parsed as a stream, token by token."""
        seq = self.start(messages, params, **chat_options)
        parser = ReplyParser(seq)
        deltas = []
        for token in [*self._tokens(script, by_bytes), tiny.EOS]:
            if seq.matcher is not None and not allows(seq.matcher.compute_mask().mask, token):
                raise ForbiddenError(self.tokenizer.decode(seq.output.token_ids))
            append(seq, token)
            reasoning = "" if seq.text.reasoning is None else seq.text.reasoning.take()
            deltas.append(parser.push(seq.text.answer.take(), reasoning, seq.is_finished))
            if seq.is_finished:
                break
        assert seq.request.error is None
        self.last_seq = seq
        return as_reply(deltas)

    def _tokens(self, script, by_bytes):
        """With `by_bytes`, only a special token has more than one byte."""
        tokens = self.tokenizer.encode(script, add_special_tokens=False)
        if not by_bytes:
            return tokens
        vocabulary = self.processor.vocabulary
        return [
            single
            for token in tokens
            for single in (
                [token]
                if token in vocabulary.special_ids
                else [vocabulary.index.with_text(bytes([byte]))[0] for byte in vocabulary.token_bytes[token]]
            )
        ]


def append(seq, token):
    append_outputs(seq, StepOutput(tokens=[token]), is_prefill=True)


def as_reply(deltas):
    calls = with_new_calls([], [call for delta in deltas for call in delta.tool_calls])
    return Reply(
        "".join(delta.content for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        [(call.name, json.loads(call.arguments)) for call in calls],
    )


def parse_in_two(seq, split):
    """Parses a finished sequence's text again, as a stream that is cut in two."""
    parser = ReplyParser(seq)
    text = seq.output.text
    return as_reply([parser.push(text[:split], seq.output.reasoning or "", False), parser.push(text[split:], "", True)])


def tool(name, properties=None, required=(), **fields):
    """A tool in OpenAI's shape. `fields` are further fields of its function."""
    if properties is not None:
        fields["parameters"] = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, **fields}}
