"""Requests that users really send, and that would hold up others if their work had no bound."""

import contextlib
import json
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from surefoot.bench.common.http_client import HttpClient

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

_LONG_KEY = "customer_shipping_address_postcode2"
_NESTED_RULES = 'e ::= [a-z ] e [a-z ] e | [a-z ] | ""'
_NUM_ABANDONED = 12
_ABANDON_SECONDS = 0.5
_READ_BYTES = 1 << 20


class CostlyRequest(NamedTuple):
    make_body: Callable[[], dict[str, Any]]  # a function, as some bodies are large
    path: str = CHAT
    num_abandoned: int = 0  # if not 0, this many clients each send a body and hang up

    def encode(self, **fields: Any) -> list[bytes]:
        """Makes the bodies to send, with `fields` in place of their own."""
        bodies = [self.make_body() | fields for _ in range(self.num_abandoned or 1)]
        return [json.dumps(body, separators=(",", ":")).encode() for body in bodies]

    def send(self, client: HttpClient, bodies: list[bytes], patience: float) -> int | None:
        """Returns the response's status, or None if there was none within `patience` seconds and it hung up."""
        with contextlib.ExitStack() as stack:
            connections = [stack.enter_context(client.sending(self.path, body)) for body in bodies]
            if self.num_abandoned:
                time.sleep(min(patience, _ABANDON_SECONDS))
                return None
            connections[0].sock.settimeout(patience)
            with contextlib.suppress(TimeoutError), connections[0].getresponse() as response:
                while response.read(_READ_BYTES):
                    pass
                return response.status
        return None


def chat_body(prompt: str, constraint: dict[str, Any], **fields: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": prompt}]
    return {"messages": messages, "structured_outputs": constraint, "temperature": 0, "max_tokens": 100} | fields


def _backtracking_pattern() -> dict[str, Any]:
    schema = {
        "type": "object",
        "patternProperties": {"^([a-z]+_?)+$": {"type": "string"}},
        "additionalProperties": {"type": "integer"},
        "required": [_LONG_KEY],
        "maxProperties": 1,
    }
    return chat_body(f'Copy this: {{"{_LONG_KEY}": 7}}', {"json": schema})


def _nested_unevaluated() -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    for _ in range(20):
        schema = {"allOf": [schema], "unevaluatedProperties": False}
    return chat_body("Give a JSON object.", {"json": schema})


def _many_unique_items() -> dict[str, Any]:
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True, "minItems": 400}
    return chat_body("List some animals.", {"json": schema})


def _many_keys_in_any_order() -> dict[str, Any]:
    properties = {f"field_{number}": {"type": "integer"} for number in range(200)}
    schema = {"type": "object", "properties": properties, "minProperties": 20, "additionalProperties": False}
    return chat_body("Fill in the fields.", {"json": schema, "key_order": "any"})


def _ambiguous_words() -> dict[str, Any]:
    return chat_body("Tell me about cats.", {"grammar": 'root ::= (word " "?)+ "."\nword ::= [a-zA-Z]+'})


def _ambiguous_tree(rules: str) -> dict[str, Any]:
    begun = ("the quick brown fox jumps over the lazy dog " * 10)[:400]
    messages = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": begun}]
    fields = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    return chat_body("", {"grammar": f"root ::= e\n{rules}"}, **fields)


def _unknown_keys() -> dict[str, Any]:
    return {"prompt": "Hi", **{f"k{number}": 0 for number in range(300_000)}}


def _many_logprobs() -> dict[str, Any]:
    return {"prompt": [3 + index % 200 for index in range(2000)], "n": 64, "prompt_logprobs": 20, "max_tokens": 1}


def _slow_to_compile() -> dict[str, Any]:
    """Its unions all overlap, so each level multiplies the work. Each such schema differs, so none is shared."""
    schemas: dict[str, Any] = {"0": {"type": "object", "required": [uuid.uuid4().hex]}}
    for level in range(1, 13):
        inner = [{"$ref": f"#/$defs/{level - 1}"}]
        schemas[str(level)] = {"oneOf": [{"allOf": inner, "required": [f"{key}{level}"]} for key in "abc"]}
    return chat_body("Give a JSON object.", {"json": {"$ref": "#/$defs/12", "$defs": schemas}})


COSTLY_REQUESTS = {
    "a pattern that backtracks": CostlyRequest(_backtracking_pattern),
    "unevaluatedProperties, 20 deep": CostlyRequest(_nested_unevaluated),
    "400 unique strings": CostlyRequest(_many_unique_items),
    "200 keys in any order": CostlyRequest(_many_keys_in_any_order),
    "ambiguous words in GBNF": CostlyRequest(_ambiguous_words),
    "`e ::= e e` after 400 letters": CostlyRequest(partial(_ambiguous_tree, "e ::= e e | [a-z ]")),
    "the same, with rules that are not regular": CostlyRequest(partial(_ambiguous_tree, _NESTED_RULES)),
    "a prompt of 4 MiB": CostlyRequest(lambda: {"prompt": "far too long " * 320_000}, COMPLETIONS),
    "a million prompts": CostlyRequest(lambda: {"prompt": [[1]] * 10**6}, COMPLETIONS),
    "300,000 unknown keys": CostlyRequest(_unknown_keys, COMPLETIONS),
    "12 slow compiles, abandoned": CostlyRequest(_slow_to_compile, num_abandoned=_NUM_ABANDONED),
    "64 replies with the logprobs of a 2,000-token prompt": CostlyRequest(_many_logprobs, COMPLETIONS),
}
