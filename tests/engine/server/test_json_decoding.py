"""A body that is parsed in pieces is read as `json.loads` reads it, and no piece is large."""

import json
import random

import pytest

from surefoot.engine.server import json_decoding
from surefoot.engine.server.json_decoding import loads_in_pieces

SCALARS = [0, -12, 0.5, 1e300, True, None, "", "a,b", '"],', "\\", "é,\ud800", "{,}", float("inf")]


def random_value(rng, depth):
    kind = rng.randrange(3) if depth else 0
    if kind == 0:
        return rng.choice(SCALARS)
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(6))]
    return items if kind == 1 else {rng.choice('ab,]}"') * rng.randrange(3): item for item in items}


def outcome(loads, body):
    try:
        return repr(loads(body))  # which also shows the order of keys
    except json.JSONDecodeError:
        return "refused"


@pytest.mark.parametrize("piece_chars", [1, 7, 30, 1000])
def test_it_agrees_with_the_standard_parser(monkeypatch, piece_chars):
    monkeypatch.setattr(json_decoding, "_PIECE_CHARS", piece_chars)
    rng = random.Random(piece_chars)
    outcomes = []
    for _ in range(1500):
        text = json.dumps(random_value(rng, 3), indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        if rng.random() < 0.6:
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(["", *',:[]{}" 1a']) + text[at + rng.randrange(2) :]
        body = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]), "surrogatepass")
        outcomes.append(outcome(json.loads, body))
        assert outcome(lambda body: loads_in_pieces(body, lambda: None), body) == outcomes[-1], text
    assert 300 < outcomes.count("refused") < 1200


@pytest.mark.parametrize(
    "value",
    [
        {"prompt": "Hi", **{f"k{number}": "" for number in range(30_000)}},
        {"logit_bias": {str(number): 0.5 for number in range(30_000)}},
        {"prompt": [[1] * 100_000] * 2},
        {"messages": [{"role": "user", "content": "a, b"}] * 8000},
    ],
    ids=["keys", "nested keys", "numbers", "objects"],
)
def test_little_is_read_between_two_rests(monkeypatch, value):
    work = [0]  # characters that the standard parser has read since each rest

    class Counting(json.JSONDecoder):
        def raw_decode(self, text, idx=0):
            result, end = super().raw_decode(text, idx)
            work[-1] += end - idx
            return result, end

    monkeypatch.setattr(json_decoding, "_DECODER", Counting())
    assert loads_in_pieces(json.dumps(value).encode(), lambda: work.append(0)) == value
    assert sum(work) > 150_000
    assert max(work) < 20_000
