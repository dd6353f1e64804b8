"""A real server process for tests, and pieces of requests to send it."""

import json
import time
from functools import cached_property

import openai

from surefoot.bench.common.server_process import ServerProcess
from tests.helpers import tiny

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
HELLO = {"messages": tiny.user("Hello")}
ENDLESS = {**HELLO, "ignore_eos": True, "cache_salt": "slow"}
_WAIT_SECONDS = 60
_POLL_SECONDS = 0.05


class Server(ServerProcess):
    """Serves the model as "tiny". steered_server.py says how a request's `cache_salt` steers it."""

    def __init__(self, model, *flags, key=None):
        key_flags = ["--api-key", key] if key else []
        super().__init__([model, "--served-model-name", "tiny", *key_flags, *flags], "tests.helpers.steered_server")
        self.key = key
        if key:
            self.headers["Authorization"] = f"Bearer {key}"

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)

    def chat(self, say=None, extra=None, **fields):
        """Returns a chat completion, having checked that the client puts the same one together from a stream.

        The model writes `say`, as far as the grammar lets it. `extra` has the fields that OpenAI's client lacks.
        """
        fields = {"model": "tiny", **HELLO, "seed": 1, **fields, "extra_body": {**(extra or {})}}
        if say is not None:
            fields["extra_body"]["cache_salt"] = f"say:{say}"
        whole = self.client.chat.completions.create(**fields)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in self.client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}):
            state.handle_chunk(chunk)
        assert _comparable(state.current_completion_snapshot) == _comparable(whole)
        return whole

    def refusal(self, path, body):
        """Sends a request that should fail, and returns the status and the error's message."""
        status, text = self.call(path, body)
        error = json.loads(text)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return status, error["message"]

    def wait_until(self, **wanted):
        """Waits until the metrics have these values."""
        for _ in range(round(_WAIT_SECONDS / _POLL_SECONDS)):
            metrics = self.metrics()
            if wanted.items() <= metrics.items():
                return
            time.sleep(_POLL_SECONDS)
        raise AssertionError({name: metrics[name] for name in wanted})

    def wait_until_empty(self):
        self.wait_until(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]


def _comparable(completion):
    """What must not depend on whether the completion was streamed."""
    choices = [
        {
            "index": choice.index,
            "finish_reason": choice.finish_reason,
            "role": choice.message.role,
            "content": choice.message.content,
            "calls": calls_of(choice),
            "reasoning": getattr(choice.message, "reasoning_content", None),
            "logprobs": choice.logprobs and [entry.model_dump() for entry in choice.logprobs.content],
        }
        for choice in sorted(completion.choices, key=lambda choice: choice.index)
    ]
    return completion.usage.prompt_tokens, completion.usage.completion_tokens, choices


def tool(name, parameters=None):
    function = {"name": name}
    if parameters is not None:
        function["parameters"] = parameters
    return {"type": "function", "function": function}


WEATHER = tool("weather", {"type": "object", "properties": {"city": {"type": "string", "maxLength": 6}}})
TOOLS = [WEATHER, tool("pet", tiny.SMALL_PET), tool("now")]


def hermes_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
