"""Writes one reply as OpenAI's `choices` have it. A whole reply is written as one delta, so both ways agree."""

import codecs
import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Sequence

from surefoot.engine.core.output_stream import Delta
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.outputs import Logprob
from surefoot.engine.server.protocol import CompletionRequest, GenerationRequest, Json
from surefoot.structured.tools.parser import CallParser, CallPiece

_LOWEST = -9999.0  # stands for minus infinity, as it does at OpenAI
_Table = dict[int, Logprob]


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST


def _likeliest(table: _Table, count: int | None) -> list[tuple[int, Logprob]]:
    return sorted(table.items(), key=lambda entry: entry[1].rank)[:count]


class _Thoughts:
    """Leaves out the tag that opens the thinking, if the model writes one."""

    def __init__(self, marker: str) -> None:
        self._tag, self._held = marker.strip().replace("</", "<", 1) if marker.startswith("</") else "", ""

    def push(self, text: str, is_last: bool) -> str:
        if self._tag:
            text, self._held = self._held + text, ""
            if text.lstrip().startswith(self._tag):
                text = text.lstrip().removeprefix(self._tag)
            elif self._tag.startswith(text.lstrip()) and not is_last:
                self._held = text
                return ""
            self._tag = ""
        return text


class Choice(ABC):
    def __init__(self, index: int, reply: SequenceState, body: GenerationRequest) -> None:
        self.tokens = 0  # written so far
        self._index, self._reply, self._body, self._is_first = index, reply, body, True
        self._spellings = reply.vocabulary.token_bytes
        self._thoughts = _Thoughts(reply.sampling.params.reasoning_end or "</think>")
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @abstractmethod
    def _own_fields(self, delta: Delta, thoughts: str) -> tuple[Json, bool]:
        """And whether they say anything."""

    def write(self, delta: Delta) -> Json | None:
        """None if there is nothing to say yet."""
        reply, body = self._reply, self._body
        ids = reply.output.token_ids[delta.tokens]
        self.tokens += len(ids)
        own, has_news = self._own_fields(delta, self._thoughts.push(delta.thoughts, delta.is_last or bool(delta.text)))
        choice = {"index": self._index, "logprobs": None, "finish_reason": None, **own}
        if body.return_token_ids:
            choice["token_ids"] = ids
        if body.return_token_sources:
            sourced = zip(ids, reply.sources[delta.tokens], strict=True)
            choice["token_sources"] = [{"text": self._text_of(token), "source": source} for token, source in sourced]
        if delta.is_last:
            choice |= {"finish_reason": self._finish_reason(), "stop_reason": reply.output.stop_reason}
        has_news |= self._is_first or delta.is_last or body.return_token_ids or body.return_token_sources
        self._is_first = False
        return choice if has_news or choice["logprobs"] else None

    def _text_of(self, token: int) -> str:
        """A character goes with the token that completes it. A stop token has none."""
        return "" if token in self._reply.sampling.stop_ids else self._characters.decode(self._spellings[token])

    def _finish_reason(self) -> str:
        """A stop string that cuts a constrained reply is not a normal stop: clients would take the text for valid."""
        output, params = self._reply.output, self._reply.sampling.params
        return "length" if output.cut_short and params.structured_outputs else str(output.finish_reason)


class ChatChoice(Choice):
    _parser: CallParser | None = None

    def _own_fields(self, delta: Delta, thoughts: str) -> tuple[Json, bool]:
        matcher, is_streamed = self._reply.matcher, self._body.stream
        content, calls = delta.text, []
        if matcher is not None and matcher.calls is not None:
            self._parser = self._parser or CallParser(matcher.calls.start.syntax)
            content, pieces = self._parser.push(content, delta.is_last)
            calls = [_call(piece, matcher.calls.start.syntax.names, is_streamed) for piece in pieces]
        message: Json = {"role": "assistant"} if self._is_first else {}
        if content or (self._is_first and self._parser is None) or (delta.is_last and not self._has_called):
            message["content"] = content
        elif not is_streamed:
            message["content"] = None
        if thoughts:
            message["reasoning_content"] = message["reasoning"] = thoughts
        if calls:
            message["tool_calls"] = calls
        return {"delta" if is_streamed else "message": message, "logprobs": self._logprobs(delta)}, bool(message)

    @property
    def _has_called(self) -> bool:
        return self._parser is not None and self._parser.calls > 0

    def _finish_reason(self) -> str:
        reason = super()._finish_reason()
        return "tool_calls" if reason == "stop" and self._has_called else reason

    def _logprobs(self, delta: Delta) -> Json | None:
        output, count = self._reply.output, self._reply.sampling.params.logprobs
        if output.logprobs is None:
            return None

        def entry(token: int, logprob: Logprob) -> Json:
            spelling = list(self._spellings[token])
            return {"token": logprob.decoded_token, "logprob": finite(logprob.logprob), "bytes": spelling}

        content = [
            entry(token, table[token]) | {"top_logprobs": [entry(*each) for each in _likeliest(table, count)]}
            for token, table in zip(output.token_ids[delta.tokens], output.logprobs[delta.tokens], strict=True)
        ]
        return {"content": content}


def _call(piece: CallPiece, names: Sequence[str], is_streamed: bool) -> Json:
    call: Json = {"index": piece.index} if is_streamed else {}
    if piece.tool is None:
        return call | {"function": {"arguments": piece.arguments}}
    identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))  # as Mistral demands
    function = {"name": names[piece.tool], "arguments": piece.arguments}
    return call | {"id": identifier, "type": "function", "function": function}


class CompletionChoice(Choice):
    def __init__(self, index: int, reply: SequenceState, body: CompletionRequest, echo: str | None) -> None:
        super().__init__(index, reply, body)
        self._echo, self._shows_reply, self._offset = echo, body.max_tokens != 0, 0
        self._offsets = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def write(self, delta: Delta) -> Json | None:
        return super().write(delta if self._shows_reply else Delta(delta.place, slice(0), "", "", delta.is_last))

    def _finish_reason(self) -> str:
        return super()._finish_reason() if self._shows_reply else "length"

    def _own_fields(self, delta: Delta, thoughts: str) -> tuple[Json, bool]:
        request, output = self._reply.request, self._reply.output
        echoes = self._is_first and self._echo is not None
        own: Json = {"text": (self._echo if echoes and self._echo else "") + delta.text}
        if thoughts:
            own["reasoning_content"] = own["reasoning"] = thoughts
        if output.logprobs is not None:
            ids, tables = output.token_ids[delta.tokens], list[_Table | None](output.logprobs[delta.tokens])
            if echoes:
                ids, tables = request.prompt_token_ids + ids, (request.prompt_logprobs or []) + tables
            own["logprobs"] = self._logprobs(ids, tables)
        if self._is_first and self._body.return_token_ids:
            own["prompt_token_ids"] = request.prompt_token_ids
        if self._is_first and "prompt_logprobs" in self._body.model_fields_set:
            own["prompt_logprobs"] = prompt_logprobs(self._reply)
        return own, bool(delta.text or thoughts)

    def _logprobs(self, ids: Sequence[int], tables: Sequence[_Table | None]) -> Json:
        offsets = []
        for token in ids:
            offsets.append(self._offset)
            self._offset += len(self._offsets.decode(self._spellings[token]))
        # Tokens that are parts of characters share a name. The likeliest is written last, and so is the one kept.
        tops = [{e.decoded_token: finite(e.logprob) for _, e in _likeliest(t or {}, None)[::-1]} for t in tables]
        return {
            "tokens": [self._spellings[token].decode(errors="replace") for token in ids],
            "token_logprobs": [t and finite(t[token].logprob) for token, t in zip(ids, tables, strict=True)],
            "top_logprobs": [dict(reversed(top.items())) or None for top in tops],
            "text_offset": offsets,
        }


def prompt_logprobs(reply: SequenceState) -> list[Json | None]:
    """As vLLM has them."""
    return [
        {str(token): vars(e) | {"logprob": finite(e.logprob)} for token, e in table.items()} if table else None
        for table in reply.request.prompt_logprobs or ()
    ]
