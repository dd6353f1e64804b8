"""A text that is far too long is refused after work that follows the context's length, and no other text is."""

import random

import pytest
import transformers
from tokenizers import AddedToken, Regex, normalizers

from surefoot import OptionError, PromptError, SamplingParams
from surefoot.engine.inputs.text_length import is_clearly_longer
from tests.helpers import internals, tiny

HUGE = "Some words, again. " * 220_000  # 4 MiB


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that is tokenized."""
    lengths = []
    real_encode = transformers.PreTrainedTokenizerFast._encode_plus

    def counted(self, text, *args, **options):
        lengths.append(len(text))
        return real_encode(self, text, *args, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "_encode_plus", counted)
    return lengths


@pytest.mark.parametrize(
    ("method", "prompt"),
    [
        ("generate", HUGE),
        ("generate", {"prompt": HUGE}),
        ("chat", tiny.user(HUGE)),
        ("chat", tiny.user("a" * 1000) * 4000),
    ],
    ids=["text", "mapping", "message", "messages"],
)
def test_the_library_reads_only_the_start_of_a_huge_prompt(plain, tokenized, method, prompt):
    with pytest.raises(PromptError, match="max_model_len"):
        getattr(plain, method)(prompt)
    assert 0 < sum(tokenized) < 20 * internals.engine(plain).max_model_len


def test_token_ids_are_counted_before_they_are_read(plain):
    with pytest.raises(PromptError, match="has 1000000000000 tokens"):
        plain.generate(range(10**12))


@pytest.mark.parametrize("name", ["prediction", "reasoning_end"])
def test_other_huge_texts_are_refused_too(plain, tokenized, name):
    with pytest.raises(OptionError, match=name):
        plain.generate("hi", SamplingParams(**{name: HUGE}))
    assert sum(tokenized) < 20 * internals.engine(plain).max_model_len


def dropping_tokenizer():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Replace(Regex(" +"), " ")]
    )
    return tokenizer


def swallowing_tokenizer():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([AddedToken("<mark>", lstrip=True, rstrip=True), "=" * 200])
    return tokenizer


@pytest.mark.parametrize("make", [tiny.byte_tokenizer, dropping_tokenizer, swallowing_tokenizer])
def test_no_text_that_fits_is_refused(make):
    tokenizer = make()
    rng = random.Random(0)
    parts = [" " * 9000, " " * 9000 + "<mark>", "=" * 6000, "<mark>", "e\u0301" * 9, "the ", "你好", "</s>"]
    for _ in range(30):
        text = "".join(rng.choices(parts, k=rng.randint(1, 6)))
        assert not is_clearly_longer(tokenizer, text, len(tokenizer.encode(text, add_special_tokens=False)))
