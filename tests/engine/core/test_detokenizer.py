"""Streamed text, stop strings and max_tokens."""

import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from surefoot import LLM, SamplingParams
from surefoot.engine.core.detokenizer import Detokenizer
from surefoot.structured.tokens.vocabulary import Vocabulary
from tests.helpers import tiny


@pytest.mark.parametrize("seed", range(500))
def test_streamed_text_is_the_text_up_to_the_first_stop(seed):
    rng = random.Random(seed)
    text = "".join(rng.choices("ab é猫🐈", k=30))
    stops = ["".join(rng.choices("ab é🐈", k=rng.randint(1, 4))) for _ in range(rng.randint(0, 3))]
    keep_stop = rng.random() < 0.5
    hits = [(end, end - len(stop)) for end in range(31) for stop in stops if text[:end].endswith(stop)]
    expected = text
    if hits:
        stop_end, stop_start = min(hits)
        expected = text[: stop_end if keep_stop else stop_start]

    detokenizer = Detokenizer(stops, keep_stop)
    unread = text.encode()
    pieces = []
    while unread:
        size = rng.randint(1, 7)
        if detokenizer.push(unread[:size], may_stop=True):
            break
        unread = unread[size:]
        pieces.append(detokenizer.take())
    assert detokenizer.close() == "".join([*pieces, detokenizer.take()]) == expected


def test_stray_bytes_flow_and_half_a_character_is_dropped():
    stream = Detokenizer([], keep_stop=False)
    for _ in range(300):
        stream.push(b"\x80", may_stop=True)
        assert stream.take() == "\ufffd"
    stream.push("🐈".encode()[:3], may_stop=True)
    assert stream.close() == "\ufffd" * 300


def sentencepiece_like(byte_fallback):
    pieces = ["</s>", "▁", "▁the", "▁cat", "s", *(f"<0x{byte:02X}>" for byte in range(256 * byte_fallback))]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps) if byte_fallback else decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.mark.parametrize(
    ("make", "text", "spelt"),
    [
        (tiny.byte_tokenizer, "the cat é🐈\n", "the cat é🐈\n"),
        (lambda: sentencepiece_like(True), "the cats é🐈\n", " the cats é🐈\n"),
        (lambda: sentencepiece_like(False), "the cats the", " the cats the"),
    ],
)
def test_tokens_spell_their_text(make, text, spelt):
    tokenizer = make()
    spellings = Vocabulary.of(tokenizer, len(tokenizer)).token_bytes
    assert b"".join(spellings[token] for token in tokenizer.encode(text)).decode() == spelt


@pytest.fixture(scope="module")
def echo(target):
    """Drafts for itself, so every step is a run of eight accepted tokens."""
    return LLM(target, speculative_config=tiny.drafting(target, 7))


@pytest.fixture(scope="module")
def letters(tokenizer):
    return {"seed": 4, "allowed_token_ids": tokenizer.convert_tokens_to_ids(list("abcdefghijklmnop"))}


def test_max_tokens_is_exact_inside_a_run(echo, letters):
    whole = tiny.reply_of(echo.generate("hi", SamplingParams(max_tokens=20, **letters)))
    for limit in range(1, 20):
        [result] = echo.generate("hi", SamplingParams(max_tokens=limit, **letters))
        assert (result.outputs[0].text, result.outputs[0].finish_reason) == (whole.text[:limit], "length")
        stats = result.speculation
        assert (stats.target_passes, stats.accepted) == ((limit + 6) // 8, stats.drafted)
        assert 1 + stats.target_passes * stats.mean_acceptance_length == pytest.approx(limit)


def test_stops_are_exact_inside_a_run(echo, letters):
    whole = tiny.reply_of(echo.generate("hi", SamplingParams(max_tokens=20, **letters)))
    for at in range(17):
        stop, token = whole.text[at : at + 3], whole.token_ids[at]
        start, first = whole.text.index(stop), whole.token_ids.index(token)
        output = tiny.reply_of(echo.generate("hi", SamplingParams(stop=stop, **letters)))
        assert (output.text, output.token_ids) == (whole.text[:start], whole.token_ids[: start + 3])
        assert (output.finish_reason, output.stop_reason) == ("stop", stop)
        kept = SamplingParams(stop=stop, include_stop_str_in_output=True, **letters)
        assert tiny.reply_of(echo.generate("hi", kept)).text == whole.text[: start + 3]
        output = tiny.reply_of(echo.generate("hi", SamplingParams(stop_token_ids=[token], **letters)))
        assert (output.text, output.token_ids[-1], output.stop_reason) == (whole.text[:first], token, token)


def test_a_stop_string_waits_for_min_tokens(echo, tokenizer):
    params = SamplingParams(allowed_token_ids=tokenizer.encode("x"), stop="x", min_tokens=5)
    assert tiny.reply_of(echo.generate("hi", params)).text == "xxxxx"


def test_special_tokens_show_only_when_asked(echo):
    for skip, text in ((True, ""), (False, "<s><s>")):
        params = SamplingParams(allowed_token_ids=[0], max_tokens=2, skip_special_tokens=skip)
        assert tiny.reply_of(echo.generate("hi", params)).text == text
