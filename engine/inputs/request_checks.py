"""Checks a request's prompt and sampling parameters against the loaded model, and resolves them to token ids."""

from collections.abc import Collection
from typing import Any, ClassVar

from transformers import LogitsProcessor, PreTrainedTokenizerBase

from surefoot.engine.config import EngineConfig
from surefoot.engine.inputs.text_length import is_clearly_longer, prompt_too_long
from surefoot.errors import GrammarError, OptionError, PromptError
from surefoot.sampling.params import SamplingParams
from surefoot.sampling.slot_state import MAX_BAD_PHRASE_LEN, MAX_BAD_PHRASES, MAX_STOP_IDS


class RepeatableParams(SamplingParams):
    """Params whose `n` may be above 1 at temperature 0, as OpenAI's API allows. The replies are then all the same."""

    _may_repeat_replies: ClassVar[bool] = True


def resolve_params(given: SamplingParams, config: EngineConfig, vocab_size: int) -> SamplingParams:
    """Returns a checked copy with the engine's defaults filled in, which later changes to the original do not reach."""
    if not isinstance(given, SamplingParams):
        raise OptionError(f"sampling_params is a {type(given).__name__}; give a SamplingParams")
    if any(isinstance(processor, LogitsProcessor) for processor in given.logits_processors):
        raise OptionError("logits_processors holds one of transformers'; wrap it in surefoot.TransformersProcessor")
    options = dict(given) | _defaults_for_unset(given, config)
    options["logprobs_mode"] = given.logprobs_mode or config.logprobs_mode
    for name in ("logprobs", "prompt_logprobs"):
        options[name] = _resolve_num_logprobs(name, options[name], config.max_logprobs, vocab_size)
    if given.allowed_token_ids:
        options["allowed_token_ids"] = list(dict.fromkeys(given.allowed_token_ids))
    params_class = RepeatableParams if isinstance(given, RepeatableParams) else SamplingParams
    params = params_class(**options)
    for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
        highest = max(getattr(params, name) or [0])
        if highest >= vocab_size:
            raise OptionError(f"{name} has the token id {highest}; the model's ids run from 0 to {vocab_size - 1}")
    return params


def _defaults_for_unset(given: SamplingParams, config: EngineConfig) -> dict[str, Any]:
    """The engine's sampling defaults, for the options that `given` does not set."""
    defaults = {name: value for name, value in config.sampling_defaults.items() if name not in given.model_fields_set}
    if "max_tokens" in defaults:
        defaults["max_tokens"] = max(defaults["max_tokens"], given.min_tokens)
    return defaults


def _resolve_num_logprobs(name: str, given: int | None, max_logprobs: int, vocab_size: int) -> int | None:
    """-1 means the whole vocabulary, both as a request and as the limit."""
    if given is None:
        return None
    count = vocab_size if given == -1 else min(given, vocab_size)
    if 0 <= max_logprobs < count:
        raise OptionError(f"{name}={given} is above max_logprobs ({max_logprobs}); raise that limit")
    return count


def check_prompt(tokens: list[int], min_tokens: int, max_model_len: int, vocab_size: int) -> None:
    if not tokens:
        raise PromptError("the prompt is empty; give it at least one token")
    room = max_model_len - len(tokens)
    if room < 1:
        raise prompt_too_long(f"{len(tokens)} tokens", max_model_len)
    if room < min_tokens:
        raise PromptError(f"the prompt leaves {room} tokens of the context, below min_tokens; shorten one of them")
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocab_size:
            raise PromptError(f"the prompt has the token id {token}; use ids from 0 to {vocab_size - 1}")


def check_prediction(prediction: str, tokenizer: PreTrainedTokenizerBase, max_model_len: int) -> None:
    text = prediction.encode(errors="replace").decode()
    if is_clearly_longer(tokenizer, text, max_model_len) or len(tokenizer.encode(text, verbose=False)) > max_model_len:
        raise OptionError(f"prediction is longer than the context of {max_model_len} tokens; shorten it")


def resolve_stopping(
    params: SamplingParams, constrained: bool, eos_ids: Collection[int], max_model_len: int
) -> tuple[list[int], int]:
    """Returns the tokens that end the reply, and how many tokens must come before one of them."""
    stop_ids = set(params.stop_token_ids)
    if constrained or not params.ignore_eos:
        stop_ids.update(eos_ids)
    if len(stop_ids) > MAX_STOP_IDS:
        raise OptionError(f"there are {len(stop_ids)} stop_token_ids with the model's own; give at most {MAX_STOP_IDS}")
    if constrained and not stop_ids:
        raise GrammarError("the model has no end token to close a constrained reply with; set stop_token_ids")
    # Nothing can follow the end of a grammar, so there ignore_eos means going on for as long as the grammar allows.
    if constrained and params.ignore_eos:
        return sorted(stop_ids), max_model_len
    return sorted(stop_ids), params.min_tokens if stop_ids else 0


def tokenize_bad_words(words: list[str], tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> list[tuple[int, ...]]:
    """Tokenizes each word with and without a leading space."""
    variants = {space + word.lstrip() for word in words for space in ("", " ")}
    encoded = {tuple(tokenizer.encode(variant, add_special_tokens=False)) for variant in variants}
    encoded = {ids for ids in encoded if ids and max(ids) < vocab_size}  # the others cannot be generated
    phrases = [ids for ids in encoded if len(ids) > 1]
    if len(phrases) > MAX_BAD_PHRASES or any(len(ids) > MAX_BAD_PHRASE_LEN for ids in phrases):
        raise OptionError(
            f"bad_words is too large; give at most {MAX_BAD_PHRASES // 2} words of several tokens, "
            f"each of at most {MAX_BAD_PHRASE_LEN}"
        )
    return sorted(encoded)
