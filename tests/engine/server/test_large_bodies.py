"""A large body that is wrong is refused at little cost, and one that is right is served."""

import json

import pytest
from pydantic import ValidationError

from surefoot import OptionError
from surefoot.engine.server.protocol import ChatRequest, CompletionRequest
from surefoot.structured.constraint import Constraint
from tests.helpers import tiny
from tests.helpers.serving import CHAT, COMPLETIONS, HELLO

UNKNOWN = {f"k{index}": 1 for index in range(300_000)}
HUGE = "Some words, again. " * 210_000
PADDING = {"user": "x" * 300_000}  # makes a body large, and has no effect


def compact(body):
    return json.dumps(body, separators=(",", ":")).encode()


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (ChatRequest, HELLO | UNKNOWN),
        (ChatRequest, {"messages": [{"role": "user", "content": "a", **UNKNOWN}]}),
        (ChatRequest, HELLO | {"logit_bias": UNKNOWN}),
        (ChatRequest, HELLO | {"stop_token_ids": [-1] * 300_000}),
        (ChatRequest, HELLO | {"allowed_token_ids": [-1] * 300_000}),
        (CompletionRequest, {"prompt": [[1]] * 300_000}),
    ],
    ids=["fields", "message", "logit_bias", "stop_token_ids", "allowed_token_ids", "prompts"],
)
def test_many_faults_make_few_errors(model, body):
    with pytest.raises(ValidationError) as refusal:
        model.model_validate(body)
    assert refusal.value.error_count() <= 1000


@pytest.mark.parametrize(
    ("options", "named"), [({"regex": "a", **UNKNOWN}, "unknown option 'k0'"), ({"choice": [1] * 300_000}, "choice")]
)
def test_many_faults_in_a_constraints_options_make_one_error(options, named):
    with pytest.raises(OptionError, match=named) as refusal:
        Constraint(**options)
    assert refusal.value.__context__.error_count() == 1


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        # Cut short, so that parsing it would give another error.
        (COMPLETIONS, b'{"prompt":[' + b"[1]," * 1_000_000, "1000002 arrays and objects"),
        (COMPLETIONS, {"prompt": ["a"] * 500_000}, "500000 prompts"),
        (COMPLETIONS, {"prompt": [1] * 500_000}, "has 500000 tokens"),
        (COMPLETIONS, {"prompt": HUGE}, "characters and over 8192 tokens"),
        (COMPLETIONS, {"prompt": HUGE, "truncate_prompt_tokens": 9000}, "characters and over 8192 tokens"),
        (CHAT, {"messages": tiny.user(HUGE)}, "characters and over 8192 tokens"),
        (CHAT, HELLO | UNKNOWN, "unknown field 'k0'"),
        (
            CHAT,
            PADDING | {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
            "messages.0.content.0.text is missing",
        ),
        (CHAT, compact(PADDING)[:-1], "not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_large_bad_body_gets_a_400_that_names_the_cause(server, path, body, named):
    status, message = server.refusal(path, body if isinstance(body, bytes) else compact(body))
    assert status == 400
    assert named in message


def test_brackets_in_strings_are_not_counted(server):
    body = HELLO | {"max_tokens": 1, "metadata": {"a": "\\", "b": '"' + '[{"\\' * 200_000}}
    assert server.call(CHAT, body)[0] == 200


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (CHAT, HELLO | {"max_tokens": 3, "seed": 1, "top_k": None}, "choices"),
        (COMPLETIONS, {"prompt": "ab" * 60_000, "truncate_prompt_tokens": 5, "max_tokens": 3, "seed": 1}, "choices"),
        ("/tokenize", HELLO, "tokens"),
        ("/tokenize", {"prompt": "a"}, "tokens"),
    ],
    ids=["chat", "truncated", "tokenize chat", "tokenize text"],
)
def test_a_large_body_is_read_as_a_small_one_is(server, path, body, field):
    small, large = (json.loads(server.call(path, compact(body) + b" " * size)[1]) for size in (0, 300_000))
    assert large[field] == small[field]
