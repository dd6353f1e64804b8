"""How each byte-level tokenizer splits a text into words, before it merges within them.

A GGUF file only names its rule, in tokenizer.ggml.pre. The patterns are those of the models' own tokenizers.
"""

from typing import NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ONE_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class SplittingRule(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before has left
    isolates_digits: bool = False  # before the patterns
    composes: bool = False  # normalizes the text to NFC first
    ignores_merges: bool = False  # takes a word that is a token as that token, whatever the merges would give
    adds_bos: bool = False  # unless the file says


def _words(digits: str, marks: str = "") -> str:
    """GPT-4's pattern. `marks` count as letters."""
    return rf"{_CONTRACTION}|{_WORD_START}[\p{{L}}{marks}]+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str = "") -> str:
    """GPT-4o's pattern, in which a capital after a small letter starts a word."""
    words = rf"{_WORD_START}{_UPPER}*{_LOWER}+{suffix}|{_WORD_START}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _ONE_DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_NAMES_BY_RULE = {
    SplittingRule((_GPT2,)): "gpt-2 phi-2 mpt olmo jais gigachat mellum trillion exaone4 granite-docling",
    SplittingRule((_GPT2,), isolates_digits=True): "smollm starcoder refact command-r codeshell exaone minerva-7b",
    SplittingRule((_words(_THREE_DIGITS),), ignores_merges=True, adds_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2"
    ),
    SplittingRule((_words(_THREE_DIGITS),), ignores_merges=True): "glm4",
    SplittingRule((_words(_THREE_DIGITS),)): "dbrx smaug-bpe chatglm-bpe",
    SplittingRule((_words(_ONE_DIGIT),), composes=True): "qwen2 deepseek-r1-qwen",
    SplittingRule((_words(_ONE_DIGIT),)): "stablelm2 hunyuan megrez",
    SplittingRule((_words(_ONE_DIGIT, marks=r"\p{M}"),), composes=True): "qwen35",
    SplittingRule((_cased_words(_ONE_DIGIT),), ignores_merges=True, adds_bos=True): "tekken",
    SplittingRule((_cased_words(_THREE_DIGITS, suffix=f"{_CONTRACTION}?"),)): "gpt-4o llama4",
    SplittingRule(_DEEPSEEK_CODER): "deepseek-coder",
    SplittingRule(_DEEPSEEK_V3): "deepseek-v3 hunyuan-dense",
}

SPLITTING_RULES = {name: rule for rule, names in _NAMES_BY_RULE.items() for name in names.split()}
"""By tokenizer.ggml.pre."""
