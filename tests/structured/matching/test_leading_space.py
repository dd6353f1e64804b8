"""With a SentencePiece tokenizer, a constrained reply may start with the space that every text starts with."""

import json
import re

import jsonschema
import pytest
import regex
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from surefoot import LLM, SamplingParams
from tests.helpers import tiny

WORDS = ['▁{"', '{"', "▁{", "▁yes", "yes", "▁Canberra", "▁Can", "▁no!", "▁▁", "name", '":']
PIECES = ["<s>", "</s>", "▁", *WORDS, *map(chr, range(33, 127)), *(f"<0x{byte:02X}>" for byte in range(256))]


@pytest.fixture(scope="module")
def spaced():
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], 0, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    template = tiny.byte_tokenizer().chat_template
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory, spaced):
    model = tiny.random_model(len(spaced), max_position_embeddings=1024)
    return tiny.save(tmp_path_factory.mktemp("spaced"), model, spaced)


@pytest.fixture(scope="module")
def plain(folder):
    return LLM(folder, speculative_config="off", max_logprobs=-1)


@pytest.fixture(scope="module")
def speculating(folder):
    return LLM(folder, speculative_config=tiny.drafting(folder, 3, combine=True))


def first_pieces(llm, constraint, chat=None, max_tokens=1, **options):
    """The pieces that a reply may start with."""
    params = SamplingParams(
        structured_outputs=constraint, max_tokens=max_tokens, logprobs=len(PIECES), logprobs_mode="processed_logprobs"
    )
    first = tiny.reply_of(llm.chat(chat or tiny.user("Hi"), params, **options)).logprobs[0]
    return {PIECES[token] for token, entry in first.items() if entry.logprob > -1e9}


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"json": tiny.PET}, '{"name":"Tom","age":4}'),
        ({"json": {"type": "integer"}}, "42"),
        ({"choice": ["yes", "no"]}, "yes"),
        ({"regex": "[A-Z][a-z]+"}, "Canberra"),
        pytest.param({"grammar": 'root ::= "yes" | "no"'}, "yes", marks=pytest.mark.slow),
    ],
)
def test_the_tokenizers_own_encoding_can_be_written(plain, speculating, spaced, constraint, text):
    script = [*spaced.encode(text), tiny.EOS]
    assert PIECES[script[0]].startswith("▁")
    params = SamplingParams(structured_outputs=constraint, temperature=0, logits_processors=[tiny.following(script)])
    for llm in (plain, speculating):
        output = tiny.reply_of(llm.chat(tiny.user("Hi"), params))
        assert (output.token_ids, output.text) == (script, text)


@pytest.mark.parametrize("backend", ["guidance", pytest.param("xgrammar", marks=pytest.mark.slow), "outlines"])
@pytest.mark.parametrize("pattern", ["[A-Z][a-z]{1,4}", "yes|no", " yes| Can|no!"])
def test_the_first_mask_has_what_fits_with_or_without_the_space(plain, backend, pattern):
    def fits(piece):
        text = piece.replace("▁", " ")
        return any(regex.fullmatch(pattern, each, partial=True) for each in (text, text.removeprefix(" ")))

    allowed = first_pieces(plain, {"regex": pattern, "backend": backend})
    assert {piece for piece in allowed if not piece.startswith("<0x")} == set(filter(fits, PIECES))


def test_a_space_that_the_constraint_allows_is_kept(plain, spaced):
    params = SamplingParams(
        structured_outputs={"regex": " ?yes"}, logits_processors=[tiny.following(spaced.encode("yes"))]
    )
    assert tiny.reply_of(plain.generate("Hi", params)).text == " yes"


def test_a_continued_reply_gets_no_free_space(plain):
    chat = [*tiny.user("Hi"), {"role": "assistant", "content": "a"}]
    assert first_pieces(plain, {"choice": ["ayes"]}, chat, continue_final_message=True) == {"yes", "y", "<0x79>"}


def test_a_bare_space_needs_room_in_the_budget(plain):
    constraint = {"json": {"const": 7}, "on_length": "close"}
    assert "▁" not in first_pieces(plain, constraint, max_tokens=1)
    assert "▁" in first_pieces(plain, constraint, max_tokens=3)


@pytest.mark.parametrize("options", [{}, {"frequency_penalty": 0.5}])
def test_sampled_replies_fit_and_speculation_changes_nothing(plain, speculating, options):
    closing = {"json": tiny.SMALL_PET, "on_length": "close"}
    requests = [
        SamplingParams(structured_outputs=constraint, seed=seed, temperature=2, max_tokens=24, **options)
        for seed in range(12)
        for constraint in (closing, {"regex": "[A-Z][a-z]{2,7}"})
    ]
    prompts = ["Hi"] * len(requests)
    outputs, speculated = (
        [each.outputs[0] for each in llm.generate(prompts, requests)] for llm in (plain, speculating)
    )
    assert [(each.token_ids, each.text) for each in outputs] == [(each.token_ids, each.text) for each in speculated]
    assert any(PIECES[output.token_ids[0]].startswith("▁") for output in outputs)
    for output in outputs[::2]:
        assert output.text.startswith("{")
        jsonschema.validate(json.loads(output.text), tiny.SMALL_PET)
    assert all(re.fullmatch("[A-Z][a-z]{2,7}", output.text) for output in outputs[1::2])
