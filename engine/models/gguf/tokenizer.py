"""Builds a transformers tokenizer from a GGUF file's vocabulary."""

from collections.abc import Callable
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from surefoot.engine.models.gguf.metadata import Metadata
from surefoot.engine.models.gguf.splitting_rules import SPLITTING_RULES
from surefoot.engine.models.gguf.vocab import GGUFVocab
from surefoot.errors import ModelError

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
_ADDED_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED, TokenType.USER_DEFINED)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_UNSTRIPPED_PHI3_TOKENS = ("<unk>", "<s>", "<|endoftext|>")


def build_tokenizer(metadata: Metadata) -> PreTrainedTokenizerBase:
    settings = metadata.section("tokenizer.ggml")
    model = settings.get("model", str, "none")
    if model not in _BUILDERS:
        raise _needs_tokenizer_error(settings, f"a tokenizer of the kind {model[:80]!r}, which cannot be built")
    for key in ("remove_extra_whitespaces", "precompiled_charsmap", "normalizer.lowercase", "add_sep_token"):
        if settings.values.get(key):
            raise _needs_tokenizer_error(settings, f"the tokenizer setting {key}, which is not supported")
    vocab = GGUFVocab(metadata)
    backend, adds_bos = _BUILDERS[model](settings, vocab)
    backend.add_tokens(_added_tokens(metadata, vocab))

    named = {
        name: vocab.tokens[token]
        for name, key in _ROLES.items()
        if (token := vocab.special_id(key)) is not None and vocab.types[token] in _ADDED_TYPES
    }
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        # Early Gemma 4 files say false, and the model does not work without one.
        add_bos_token="bos_token" in named and (settings.get("add_bos_token", bool, adds_bos) or model == "gemma4"),
        add_eos_token="eos_token" in named and settings.get("add_eos_token", bool, False),
        chat_template=read_chat_template(metadata),
        clean_up_tokenization_spaces=False,
        **named,
    )


def read_chat_template(metadata: Metadata) -> Any:
    """The template or None. A file with several, such as one for tools, gives them by name, as transformers does."""
    default = metadata.get("tokenizer.chat_template", str, "")
    section = metadata.section("tokenizer.chat_template")
    others = {name: section.get(name, str) for name in section.values}
    if not others:
        return default or None
    return {"default": default, **others} if default else others


def _added_tokens(metadata: Metadata, vocab: GGUFVocab) -> list[AddedToken]:
    """The tokens that are found in a text before it is split. Phi-3's swallow the whitespace after them."""
    is_phi3 = any(word in metadata.get("general.name", str, "").lower() for word in ("phi-3", "phi3"))
    return [
        AddedToken(
            text,
            special=token_type != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and text not in _UNSTRIPPED_PHI3_TOKENS,
        )
        for text, token_type in zip(vocab.tokens, vocab.types, strict=True)
        if token_type in _ADDED_TYPES
    ]


def _byte_level(settings: Metadata, vocab: GGUFVocab) -> tuple[Tokenizer, bool]:
    """GPT-2's kind: merges over bytes, within the words that a rule splits the text into."""
    name = settings.get("pre", str, "")
    if name not in SPLITTING_RULES:
        what = f"the unknown splitting rule {name[:80]!r}" if name else "no splitting rule"
        raise _needs_tokenizer_error(settings, f"{what} (tokenizer.ggml.pre)")
    rule = SPLITTING_RULES[name]
    backend = Tokenizer(BPE(vocab.ids, _stored_merges(settings, vocab), ignore_merges=rule.ignores_merges))
    if rule.composes:
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *([pre_tokenizers.Digits(individual_digits=True)] if rule.isolates_digits else []),
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend, rule.adds_bos


def _sentencepiece(settings: Metadata, vocab: GGUFVocab) -> tuple[Tokenizer, bool]:
    """Llama 2's kind, which has a score for each token in place of merges."""
    adds_space = settings.get("add_space_prefix", bool, True)
    return _character_level(vocab, _merges_from_scores(settings, vocab), adds_space), True


def _gemma4(settings: Metadata, vocab: GGUFVocab) -> tuple[Tokenizer, bool]:
    return _character_level(vocab, _stored_merges(settings, vocab), adds_space=False), True


_BUILDERS: dict[str, Callable[[Metadata, GGUFVocab], tuple[Tokenizer, bool]]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
}
"""By tokenizer.ggml.model. Each also returns whether a text starts with BOS, where the file does not say."""


def _character_level(vocab: GGUFVocab, merges: list[tuple[str, str]], adds_space: bool) -> Tokenizer:
    """Merges over the characters of the whole text. One that has no token is spelt in bytes.

    With `adds_space`, a space is put before the text, and after each added token that text follows.
    """
    unknown = vocab.special_id("unknown")
    unknown_text = None if unknown is None else vocab.tokens[unknown]
    backend = Tokenizer(BPE(vocab.ids, merges, unk_token=unknown_text, fuse_unk=True, byte_fallback=True))
    prepend = [normalizers.Prepend(_SPACE)] if adds_space else []
    strip = [decoders.Strip(" ", left=1)] if adds_space else []
    backend.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", _SPACE)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return backend


def _stored_merges(settings: Metadata, vocab: GGUFVocab) -> list[tuple[str, str]]:
    """Leaves out a merge of tokens that the vocabulary lacks, as the converter respells some added tokens."""
    ids = vocab.ids
    merges = []
    for merge in settings.array("merges", str):
        cut = merge.find(" ", 1)
        left = merge[:cut]
        right = merge[cut + 1 :]
        if cut > 0 and left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return merges


def _merges_from_scores(settings: Metadata, vocab: GGUFVocab) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best-scoring token, so each cut of a token is a merge.

    It breaks a tie to the left. Runs of spaces share one score, and merging the longest left part first does the same.
    """
    ids = vocab.ids
    scores = settings.get("scores", list)
    if len(scores) < len(vocab.tokens) or isinstance(scores[0], str):
        raise settings.bad_value_error("scores")
    ranked = [
        (-scores[token], 0 if text.strip(_SPACE) else -cut, token, text[:cut], text[cut:])
        for token, text in enumerate(vocab.tokens)
        if vocab.types[token] == TokenType.NORMAL
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    return [(left, right) for *_, left, right in sorted(ranked)]


def _needs_tokenizer_error(settings: Metadata, what: str) -> ModelError:
    return ModelError(
        f'{settings.file_name!r} has {what}; name the original model, as in tokenizer="org/model" (--tokenizer)'
    )
