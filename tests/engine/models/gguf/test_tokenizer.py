"""Tokenizers built from GGUF files, and the `tokenizer` option.

SUREFOOT_LLAMA_CPP_VOCABS names llama.cpp's models/ folder, for the test against its vocabularies and vectors.
"""

import itertools
import os
import random
from pathlib import Path

import pytest
import transformers
from gguf import TokenType

from surefoot import LLM, ModelError, SamplingParams
from surefoot.engine.inputs.chat import encode_chat
from surefoot.engine.models.gguf.metadata import Metadata
from surefoot.engine.models.gguf.vocab import GGUFVocab
from surefoot.engine.models.weights.opening import open_checkpoint, open_tokenizer
from surefoot.engine.startup.build import usable_vocab_size
from surefoot.structured.tokens.vocabulary import Vocabulary
from tests.helpers import gguf_files, tiny

PIECES = [
    *(
        "the",
        " cat",
        "Cat",
        "CAT",
        "'s",
        "'LL",
        "1",
        "2345678",
        "\u00b2",
        "\u0663",
        "\u216b",
        ".",
        "...",
        '{"',
        "/",
        "_",
    ),
    *(" ", "  ", "     ", "\t", "\n", "\r\n", "\n\n", "\u00a0", "\u3000", "\u2028", "\x00", "\x04", "\x1c", "\x85"),
    *(
        "\u00e9",
        "e\u0301",
        "\u4e2d\u6587",
        "\U0001f999",
        "\u200d",
        "\ufeff",
        "\u0928\u093f",
        "<s>",
        "</s>",
        "<|im_end|>",
    ),
]


def odd_texts(count, pieces=PIECES):
    rng = random.Random(0)
    return ["".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(count)]


def rebuilt(tmp_path, metadata):
    return open_tokenizer(gguf_files.write(tmp_path / "vocab.gguf", metadata))


def assert_same_ids(ours, original, count):
    for text in odd_texts(count):
        assert ours.encode(text) == original.encode(text), repr(text)
    assert Vocabulary.of(ours, len(ours)).grammar_bytes == Vocabulary.of(original, len(ours)).grammar_bytes


@pytest.fixture(scope="module")
def unsplit():
    """Its merges cross every boundary, so its ids show where a rule has split a text."""
    return tiny.byte_tokenizer(900, odd_texts(400, [piece for piece in PIECES if "<" not in piece]), split=False)


@pytest.mark.parametrize("rule", ["gpt-2", "qwen2"])
def test_byte_level_rules_against_transformers_own(tmp_path, unsplit, rule):
    metadata = gguf_files.tokenizer_metadata(unsplit) | {"tokenizer.ggml.pre": rule}
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    original_class = {"gpt-2": transformers.GPT2Tokenizer, "qwen2": transformers.Qwen2Tokenizer}[rule]
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": None, "pad_token": None}
    assert_same_ids(rebuilt(tmp_path, metadata), original_class(vocab=unsplit.get_vocab(), merges=merges, **named), 300)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("smollm", "He|'|LL| camelCase| |1|2|3|4| e|\u0301|x|.|\n|/"),
        ("llama-bpe", "He|'LL| camelCase| |123|4| e|\u0301x|.\n|/"),
        ("qwen35", "He|'LL| camelCase| |1|2|3|4| e\u0301x|.\n|/"),
        ("tekken", "He|'LL| camel|Case| |1|2|3|4| e\u0301x|.\n/"),
        ("gpt-4o", "He'LL| camel|Case| |123|4| e\u0301x|.\n/"),
        ("deepseek-v3", "He|'LL| camelCase| |123|4| e\u0301x|.\n|/"),
    ],
)
def test_where_each_rule_splits(tmp_path, tokenizer, rule, words):
    ours = rebuilt(tmp_path, gguf_files.tokenizer_metadata(tokenizer) | {"tokenizer.ggml.pre": rule})
    text = words.replace("|", "")
    spans = [span for _, span in ours.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(text[start:end] for start, end in spans) == words


def test_llama3_adds_bos_and_takes_a_whole_word_without_merges(tmp_path, tokenizer):
    metadata = gguf_files.tokenizer_metadata(tokenizer) | {"tokenizer.ggml.pre": "llama-bpe"}
    metadata["tokenizer.ggml.tokens"].append("zebra")
    metadata["tokenizer.ggml.token_type"].append(int(TokenType.NORMAL))
    assert rebuilt(tmp_path, metadata).encode("zebra") == [tokenizer.bos_token_id, len(tokenizer)]
    ends = {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": True}
    assert rebuilt(tmp_path, metadata | ends).encode("zebra") == [len(tokenizer), tiny.EOS]


def sentencepiece_metadata():
    """Random words with their own scores, and runs of spaces that share the lowest, as Llama 2 has them."""
    rng = random.Random(0)
    words = ["".join(word) for size in (2, 3, 4) for word in itertools.product("\u2581abc", repeat=size)]
    pieces = [*"\u2581abc", *rng.sample([word for word in words if word.strip("\u2581")], 120)]
    spaces = ["\u2581" * size for size in (2, 4, 3, 6, 5)]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces, *spaces]
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * 129]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [*(-rng.random() for _ in tokens[:-5]), *[-1e9] * 5],
        "tokenizer.ggml.token_type": list(map(int, types)),
    }


def sentencepiece_ids(metadata, text):
    """The algorithm as it is defined: join the best-scoring pair, the leftmost of equals, until there is none."""
    tokens = metadata["tokenizer.ggml.tokens"]
    scores = dict(zip(tokens, metadata["tokenizer.ggml.scores"], strict=True))
    symbols = list(text.replace(" ", "\u2581"))
    while pairs := [(-scores[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(symbols)) if a + b in scores]:
        _, at = min(pairs)
        symbols[at : at + 2] = [symbols[at] + symbols[at + 1]]
    spelt = ([symbol] if symbol in scores else [f"<0x{byte:02X}>" for byte in symbol.encode()] for symbol in symbols)
    return [tokens.index(piece) for pieces in spelt for piece in pieces]


@pytest.mark.parametrize("adds_space", [None, False])
def test_sentencepiece(tmp_path, adds_space):
    metadata = sentencepiece_metadata() | {"tokenizer.ggml.add_space_prefix": adds_space}
    ours = rebuilt(tmp_path, metadata)
    for text in filter(None, odd_texts(300, [*"aabbcc \n\u00e9", "   ", "        "])):
        ids = sentencepiece_ids(metadata, text if adds_space is False else f" {text}")
        assert ours.encode(text) == [1, *ids], repr(text)
        assert ours.decode(ids) == text
    vocabulary = Vocabulary.of(ours, len(ours))
    assert vocabulary.grammar_bytes[:261] == [b"", b"", b"", *(bytes([byte]) for byte in range(256)), b" ", b"a"]
    assert vocabulary.adds_leading_space == (adds_space is None)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["llguidance", "xgrammar", "outlines"])
def test_grammars_run_on_a_sentencepiece_vocabulary(tmp_path, backend):
    metadata = sentencepiece_metadata()
    model = tiny.random_model(len(metadata["tokenizer.ggml.tokens"]))
    metadata |= gguf_files.model_metadata(model.config)
    llm = LLM(gguf_files.write(tmp_path / "a.gguf", metadata, gguf_files.model_tensors(model)))
    params = SamplingParams(seed=0, max_tokens=30, structured_outputs={"regex": "ab c\u00e9 [xy]", "backend": backend})
    assert tiny.reply_of(llm.generate("a", params)).text in ("ab c\u00e9 x", "ab c\u00e9 y")


def test_token_types_stop_ids_padding_and_templates(tmp_path, tokenizer):
    extra = {
        "<|im_end|>": TokenType.USER_DEFINED,  # a stop token by its text, whatever its type
        "<|own_eot|>": TokenType.CONTROL,
        "<|own_eom|>": TokenType.CONTROL,
        "<|other|>": TokenType.CONTROL,
        "<b>": TokenType.USER_DEFINED,
        "<eos>": TokenType.NORMAL,
        "[PAD302]": TokenType.UNUSED,
    }
    metadata = gguf_files.tokenizer_metadata(tokenizer)
    metadata["tokenizer.ggml.tokens"] += list(extra)
    metadata["tokenizer.ggml.token_type"] += map(int, extra.values())
    metadata |= {"tokenizer.ggml.eot_token_id": 297, "tokenizer.ggml.eom_token_id": 298}
    metadata["tokenizer.chat_template.tool_use"] = "with tools"
    path = gguf_files.save(tmp_path / "a.gguf", tiny.random_model(303), tokenizer, metadata=metadata)
    checkpoint = open_checkpoint(path)
    ours = checkpoint.tokenizer
    assert checkpoint.eos_ids == {tiny.EOS, 296, 297, 298}
    assert usable_vocab_size(checkpoint) == 302
    assert ours.encode("<|other|><b>") == [299, 300]
    assert Vocabulary.of(ours, 302).grammar_bytes[296:] == [b"", b"", b"", b"", b"<b>", b"<eos>"]

    chat = tiny.user("the <|im_end|> cat")
    assert (
        encode_chat(ours, chat, SamplingParams()).token_ids == encode_chat(tokenizer, chat, SamplingParams()).token_ids
    )
    assert ours.apply_chat_template(chat, tools=[{"name": "f"}], tokenize=False) == "with tools"


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"tokenizer.ggml.pre": "novel"}, "the unknown splitting rule 'novel'"),
        ({"tokenizer.ggml.pre": None}, "no splitting rule"),
        ({"tokenizer.ggml.model": "t5"}, "a tokenizer of the kind 't5'"),
        ({"tokenizer.ggml.remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_is_refused_until_one_is_named(save, tmp_path, tokenizer, metadata, cause):
    path = save(metadata=metadata)
    with pytest.raises(ModelError, match=f"{cause}.*tokenizer="):
        LLM(path)
    tokenizer.save_pretrained(tmp_path / "alone")
    (tmp_path / "alone" / "chat_template.jinja").unlink()
    llm = LLM(path, tokenizer=tmp_path / "alone", speculative_config=tiny.drafting(path))
    assert llm.get_tokenizer().encode("the cat") == tokenizer.encode("the cat")
    assert llm.get_tokenizer().chat_template == tokenizer.chat_template  # the file's, as the folder has none


def test_the_tokenizer_option_for_a_folder(save, target, tmp_path, unsplit):
    path = save(metadata={"tokenizer.chat_template": "the file's"})
    assert LLM(target, tokenizer=path).get_tokenizer().chat_template == "the file's"
    unsplit.save_pretrained(tmp_path / "large")
    with pytest.raises(ModelError, match=r"has \d+ tokens, and .* only 296"):
        LLM(target, tokenizer=tmp_path / "large")
    (tmp_path / "empty").mkdir()
    for name in ("empty", "absent"):
        with pytest.raises(ModelError, match="cannot load the tokenizer of"):
            LLM(target, tokenizer=tmp_path / name)


def test_another_models_tokenizer_is_refused(save, tmp_path):
    tiny.letter_tokenizer().save_pretrained(tmp_path / "letters")
    with pytest.raises(ModelError, match="has other tokens than"):
        LLM(save(), tokenizer=tmp_path / "letters")


@pytest.mark.real_model
def test_smollm2_gets_its_original_ids(tmp_path):
    # AutoTokenizer would put GPT-2's rule in place of the one in tokenizer.json, and so not isolate digits.
    original = transformers.PreTrainedTokenizerFast.from_pretrained(tiny.SMOL)
    metadata = gguf_files.tokenizer_metadata(original) | {"tokenizer.ggml.pre": "smollm"}
    for token in original.added_tokens_decoder:
        metadata["tokenizer.ggml.token_type"][token] = int(TokenType.CONTROL)
    assert_same_ids(rebuilt(tmp_path, metadata), original, 1000)


@pytest.mark.slow
@pytest.mark.skipif("SUREFOOT_LLAMA_CPP_VOCABS" not in os.environ, reason="needs llama.cpp's models/ folder")
@pytest.mark.parametrize(
    "name",
    [
        *("llama-spm", "llama-bpe", "qwen2", "qwen35", "gemma-4", "phi-3"),
        *("command-r", "deepseek-coder", "gpt-2", "mpt", "refact", "starcoder"),
    ],
)
def test_llama_cpps_vectors(name):
    path = Path(os.environ["SUREFOOT_LLAMA_CPP_VOCABS"]) / f"ggml-vocab-{name}.gguf"
    ours = open_tokenizer(path)
    if name == "qwen35":  # some of its vectors are not in NFC, to which llama.cpp does not normalize
        ours.backend_tokenizer.normalizer = None
    token_bytes = Vocabulary.of(ours, len(ours)).token_bytes
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix("\n__ggml_vocab_test__\n")
    lines = Path(f"{path}.out").read_text().splitlines()
    for text, line in zip(texts.split("\n__ggml_vocab_test__\n"), lines, strict=True):
        ids = list(map(int, line.split()))
        assert ours.encode(text, add_special_tokens=False) == ids, repr(text)
        assert b"".join(token_bytes[token] for token in ids).decode() in (text, f" {text}")


@pytest.mark.parametrize(
    ("stopping", "others"),
    [
        (["<|return|>", "<|call|>"], ["<|end|>", "<|start|>"]),
        (["<|end|>"], ["<|call|>"]),
        (["<turn|>", "<|tool_response>"], ["<|turn>", "<tool_response|>"]),
        (["<end_of_turn>"], ["<start_of_turn>"]),
    ],
    ids=["gpt-oss", "Phi-3", "Gemma 4", "Gemma 3"],
)
def test_each_familys_stop_tokens(stopping, others):
    vocab = GGUFVocab(Metadata("a.gguf", {"tokenizer.ggml.tokens": [*stopping, *others]}))
    assert vocab.stop_ids == set(range(len(stopping)))
