"""Checks a request against the loaded model and turns it into replies, before it can cost anyone else anything."""

import contextlib
import hashlib
import secrets
import time
import warnings
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property

from transformers import LogitsProcessor, PreTrainedTokenizerBase

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.detokenizer import Detokenizer
from surefoot.engine.core.pending_request import PendingRequest
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.engine.outputs import CompletionOutput, RequestMetrics, RequestOutput
from surefoot.errors import GrammarError, OptionError, PromptError
from surefoot.sampling.noise import sample_seed
from surefoot.sampling.params import SamplingParams
from surefoot.sampling.state import MAX_PHRASE_TOKENS, MAX_PHRASES, MAX_STOP_IDS, SamplingMetadata
from surefoot.spec_decode.config import RuleName
from surefoot.structured.compile.compiled import CompiledGrammar
from surefoot.structured.compile.compiler import GrammarCompiler
from surefoot.structured.constraint import Constraint
from surefoot.structured.reasoning_end import ReasoningEnd
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.tools.toolbox import CompiledTools


def _digest(salt: str) -> bytes:
    """Unlike any block's hash, so that no salt can pass for a prefix of another scope."""
    return hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=20).digest()


@dataclass(frozen=True)
class InputProcessor:
    config: EngineConfig
    tokenizer: PreTrainedTokenizerBase
    vocabulary: Vocabulary
    eos_ids: frozenset[int]
    max_model_len: int
    draft_length: int

    @cached_property
    def compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.vocabulary)

    def process(self, prompt: EncodedPrompt, given: SamplingParams) -> PendingRequest:
        request = RequestOutput(prompt.text, prompt.token_ids, [], RequestMetrics(time.perf_counter()))
        params = self._resolved(given)
        length = len(prompt.token_ids)
        self._check_prediction(params)
        self._check_prompt(prompt.token_ids, params)
        constraint = None if params.structured_outputs is None else Constraint(**params.structured_outputs)
        marker = self._marker(prompt, params)
        constrained = constraint is not None or prompt.toolbox is not None
        stop_ids, min_tokens = self._stopping(params, constrained)
        bad_words, rule = self._bad_words(params), self._rule(params)
        salt = b"" if params.cache_salt is None else _digest(params.cache_salt)
        # With the prefix cache off, a request's replies still share its prompt, under a scope of their own.
        scope = salt if self.config.enable_prefix_caching else secrets.token_bytes(16) if params.n > 1 else None
        if params.prompt_logprobs is not None:
            request.prompt_logprobs = [None]
        request.outputs = [
            CompletionOutput(i, logprobs=None if params.logprobs is None else []) for i in range(params.n)
        ]
        replies = [
            SequenceState(
                tokens=list(prompt.token_ids),
                max_length=min(self.max_model_len, length + (params.max_tokens or self.max_model_len)),
                max_drafts=self.draft_length if params.speculation else 0,
                needs_host_sync=bool(constrained or marker or params.logits_processors or self._drafts_on_host(params)),
                cache_scope=scope,
                keeps_cache=self.config.enable_prefix_caching,
                unscored_from=0 if params.prompt_logprobs is not None and output.index == 0 else None,
                request=request,
                output=output,
                sampling=SamplingMetadata(
                    params=params,
                    seed=sample_seed(params.seed if params.is_seeded else None, output.index),
                    prompt_length=length,
                    coupled=rule == "coupled",
                    stop_ids=stop_ids,
                    min_tokens=min_tokens,
                    constrained=constrained,
                    bad_words=bad_words,
                ),
                rule=rule,
                text=Detokenizer(params.stop, params.include_stop_str_in_output),
                thoughts=Detokenizer([marker.spelling.decode(errors="replace")], keep_stop=False) if marker else None,
                vocabulary=self.vocabulary,
                salt=salt,
            )
            for output in request.outputs
        ]
        return PendingRequest(replies, constraint, self._grammar(prompt, constraint), marker, prompt.continued)

    def _grammar(
        self, prompt: EncodedPrompt, constraint: Constraint | None
    ) -> Future[CompiledGrammar] | Future[CompiledTools] | None:
        job, seconds = constraint.job if constraint else None, self.config.max_compile_seconds
        if prompt.toolbox is None:
            return self.compiler.submit(job, seconds) if job else None
        if job and job.closes:
            raise OptionError('on_length="close" cannot close a tool call; leave it out, or set tool_choice to "none"')
        return self.compiler.submit_tools(prompt.toolbox, job, seconds)

    def _marker(self, prompt: EncodedPrompt, params: SamplingParams) -> ReasoningEnd | None:
        """None if the reply does not start by thinking, as when the chat template has already closed the thoughts."""
        if params.reasoning_end is None and params.thinking_token_budget is None:
            return None
        text, spellings = params.reasoning_end or "</think>", self.vocabulary.token_bytes
        spelling = text.encode(errors="surrogatepass")
        before = b"".join(spellings[token] for token in prompt.token_ids).removesuffix(prompt.continued.encode())
        if before.rstrip().endswith(spelling.rstrip() or spelling):
            return None
        tokens = self.vocabulary.minimal_tokenizer().tokens(spelling)
        with contextlib.suppress(TypeError, IndexError):  # the tokenizer's own way is better, if it spells the same
            own = self.tokenizer.encode(text, add_special_tokens=False)
            tokens = own if b"".join(spellings[token] for token in own) == spelling else tokens
        if tokens is None:
            raise OptionError(f"the model has no tokens for reasoning_end {text!r}; give the marker that it writes")
        return ReasoningEnd(spelling, spellings, tokens)

    def _resolved(self, given: SamplingParams) -> SamplingParams:
        """A checked copy with the engine's defaults filled in, safe from later changes to the original."""
        if not isinstance(given, SamplingParams):
            raise OptionError(f"sampling_params is a {type(given).__name__}; give a SamplingParams")
        if any(isinstance(processor, LogitsProcessor) for processor in given.logits_processors):
            raise OptionError("logits_processors holds one of transformers'; wrap it in surefoot.TransformersProcessor")
        options, size = dict(given), self.vocabulary.size
        options["logprobs_mode"] = given.logprobs_mode or self.config.logprobs_mode
        for name in ("logprobs", "prompt_logprobs"):
            if options[name] is not None:
                options[name] = size if options[name] == -1 else min(options[name], size)
                if 0 <= self.config.max_logprobs < options[name]:
                    limit = self.config.max_logprobs
                    raise OptionError(
                        f"{name}={getattr(given, name)} is above max_logprobs ({limit}); raise that limit"
                    )
        options["allowed_token_ids"] = given.allowed_token_ids and list(dict.fromkeys(given.allowed_token_ids))
        params = SamplingParams(**options)
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            if (highest := max(getattr(params, name) or [0])) >= size:
                raise OptionError(f"{name} has the token id {highest}; the model's ids run from 0 to {size - 1}")
        return params

    def _check_prompt(self, tokens: list[int], params: SamplingParams) -> None:
        if not tokens:
            raise PromptError("the prompt is empty; give it at least one token")
        if (room := self.max_model_len - len(tokens)) < 1:
            raise PromptError(
                f"the prompt has {len(tokens)} tokens, but the context (max_model_len) holds {self.max_model_len} "
                "with the reply; shorten the prompt"
            )
        if room < params.min_tokens:
            raise PromptError(f"the prompt leaves {room} tokens of the context, below min_tokens; shorten one of them")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocabulary.size:
                raise PromptError(f"the prompt has the token id {token}; use ids from 0 to {self.vocabulary.size - 1}")

    def _check_prediction(self, params: SamplingParams) -> None:
        if not params.prediction:
            return
        text = params.prediction[: 32 * self.max_model_len].encode(errors="replace").decode()
        if len(text) < len(params.prediction) or len(self.tokenizer.encode(text, verbose=False)) > self.max_model_len:
            raise OptionError(f"prediction is longer than the context of {self.max_model_len} tokens; shorten it")
        if not (self.draft_length and params.speculation):
            warnings.warn("prediction has no effect while speculation is off", stacklevel=1)

    def _stopping(self, params: SamplingParams, constrained: bool) -> tuple[list[int], int]:
        """The tokens that end the reply, and how many tokens must come before one."""
        # Nothing can follow the end of a grammar, so there ignore_eos means going on for as long as it allows.
        stop_ids = sorted({*params.stop_token_ids, *(() if params.ignore_eos and not constrained else self.eos_ids)})
        if len(stop_ids) > MAX_STOP_IDS:
            raise OptionError(
                f"there are {len(stop_ids)} stop_token_ids with the model's own; give at most {MAX_STOP_IDS}"
            )
        if constrained and not stop_ids:
            raise GrammarError("the model has no end token to close a constrained reply with; set stop_token_ids")
        if constrained and params.ignore_eos:
            return stop_ids, self.max_model_len
        return stop_ids, params.min_tokens if stop_ids else 0

    def _bad_words(self, params: SamplingParams) -> list[tuple[int, ...]]:
        spellings = {space + word.lstrip() for word in params.bad_words for space in ("", " ")}
        words = {tuple(self.tokenizer.encode(spelling, add_special_tokens=False)) for spelling in spellings}
        words = {word for word in words if word and max(word) < self.vocabulary.size}  # others cannot be generated
        if sum(len(word) > 1 for word in words) > MAX_PHRASES or any(len(word) > MAX_PHRASE_TOKENS for word in words):
            raise OptionError(
                f"bad_words is too large; give at most {MAX_PHRASES // 2} words of several tokens, "
                f"each of at most {MAX_PHRASE_TOKENS}"
            )
        return sorted(words)

    def _drafts_on_host(self, params: SamplingParams) -> bool:
        """Whether a source was asked for by name that needs the reply's last tokens."""
        speculative = self.config.speculative_config
        return bool(params.speculation and speculative and (params.prediction or speculative.asks_for_suffix))

    def _rule(self, params: SamplingParams) -> RuleName:
        speculative = self.config.speculative_config
        if speculative is None or params.temperature == 0:  # for greedy decoding the rules are all the same
            return "coupled"
        if speculative.verification != "auto":
            return speculative.verification
        # Without a model every draft is certain. All rules then accept alike, and this one is the cheapest.
        return "coupled" if params.is_seeded or not speculative.uses_model else "block"
