"""Finds that a text is far too long for the context without tokenizing all of it."""

from transformers import PreTrainedTokenizerBase

from surefoot.errors import PromptError

_CHARS_PER_TOKEN = 5  # a little above that of prose, so that one try is usually enough
# Cutting a text changes only the tokens near the cut. This is far more than it can add.
_CUT_MARGIN_TOKENS = 256


def is_clearly_longer(tokenizer: PreTrainedTokenizerBase, text: str, max_tokens: int) -> bool:
    """Whether the text's start alone has more than `max_tokens` tokens. The cost follows that limit, not the text.

    It tokenizes starts of doubling length, up to half of the text. A bound in characters would not do: one token may
    stand for any number of them, where a tokenizer drops or merges some.
    """
    limit = max_tokens + _CUT_MARGIN_TOKENS
    num_chars = _CHARS_PER_TOKEN * limit
    while 2 * num_chars <= len(text):
        start = text[:num_chars].encode(errors="replace").decode()
        if any(token.lstrip for token in tokenizer.added_tokens_decoder.values()):
            start = start.rstrip()  # such a token may come after the cut, and swallow the whitespace before it
        if len(tokenizer.encode(start, add_special_tokens=False, verbose=False)) > limit:
            return True
        num_chars *= 2
    return False


def check_text_length(tokenizer: PreTrainedTokenizerBase, text: str, max_model_len: int | None) -> None:
    """Refuses a prompt that clearly cannot fit the context. One that passes is checked again once it is tokenized."""
    if max_model_len is not None and is_clearly_longer(tokenizer, text, max_model_len):
        raise prompt_too_long(f"{len(text)} characters and over {max_model_len} tokens", max_model_len)


def prompt_too_long(length: str, max_model_len: int) -> PromptError:
    return PromptError(
        f"the prompt has {length}, but the context (max_model_len) holds {max_model_len} "
        "with the reply; shorten the prompt"
    )
