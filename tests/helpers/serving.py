"""What tests share about a running server."""

import json
import time
from functools import cached_property

import openai

from surefoot.bench.server_process import ServerProcess
from tests.helpers import tiny

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": tiny.user("Hello")}
ENDLESS = {**HELLO, "ignore_eos": True, "cache_salt": "slow"}


class Server(ServerProcess):
    def __init__(self, model, *flags, key=None):
        key_flags = ["--api-key", key] if key else []
        super().__init__([model, "--served-model-name", "tiny", *key_flags, *flags], "tests.helpers.steered_server")
        self.key = key
        self.headers |= {"Authorization": f"Bearer {key}"} if key else {}

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)

    def chat(self, say=None, extra=None, **fields):
        """The reply, having checked that the client puts the same one together from a stream."""
        fields = {"model": "tiny", **HELLO, "seed": 1, **fields, "extra_body": {**(extra or {})}}
        fields["extra_body"] |= {} if say is None else {"cache_salt": f"say:{say}"}
        whole = self.client.chat.completions.create(**fields)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in self.client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}):
            state.handle_chunk(chunk)
        assert gist(state.current_completion_snapshot) == gist(whole)
        return whole

    def refusal(self, path, body):
        status, text = self.call(path, body)
        error = json.loads(text)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return status, error["message"]

    def wait_until(self, **wanted):
        for _ in range(1200):
            if wanted.items() <= (metrics := self.metrics()).items():
                return
            time.sleep(0.05)
        raise AssertionError({name: metrics[name] for name in wanted})

    def wait_until_empty(self):
        self.wait_until(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]


def gist(completion):
    return (completion.usage.prompt_tokens, completion.usage.completion_tokens), [
        (
            (choice.index, choice.finish_reason, choice.message.role, choice.message.content, calls_of(choice)),
            getattr(choice.message, "reasoning_content", None),
            choice.logprobs and [entry.model_dump() for entry in choice.logprobs.content],
        )
        for choice in sorted(completion.choices, key=lambda choice: choice.index)
    ]


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name} | ({} if parameters is None else {"parameters": parameters})}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
