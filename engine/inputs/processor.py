"""Turns a tokenized prompt and its `SamplingParams` into sequences, and starts compiling the request's grammar."""

import hashlib
import secrets
import time
import warnings
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from surefoot.engine.config import EngineConfig
from surefoot.engine.core.block_pool import extend_hashes
from surefoot.engine.core.detokenizer import Detokenizer
from surefoot.engine.core.pending_request import PendingRequest
from surefoot.engine.core.reply_text import ReplyText
from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.fields.recorder import new_recorder
from surefoot.engine.inputs import request_checks
from surefoot.engine.inputs.chat_encoder import ChatEncoder
from surefoot.engine.inputs.prompts import EncodedPrompt, encode_prompt
from surefoot.engine.inputs.reasoning_start import ReasoningStart
from surefoot.engine.outputs import CompletionOutput, RequestMetrics, RequestOutput
from surefoot.kernels.paging import BLOCK_SIZE
from surefoot.kernels.types import Rule
from surefoot.sampling.metadata import SamplingMetadata
from surefoot.sampling.noise import sample_seed
from surefoot.sampling.params import SamplingParams
from surefoot.spec_decode.lookup.factory import LookupFactory
from surefoot.structured.compile.compiled import CompiledGrammar
from surefoot.structured.compile.compiler import GrammarCompiler
from surefoot.structured.constraint import Constraint, split_for_tools
from surefoot.structured.quotes.annotation import QUOTE_KEYWORD
from surefoot.structured.quotes.source import Source
from surefoot.structured.reasoning.reader import ReasoningReader
from surefoot.structured.tokens.vocabulary import Vocabulary
from surefoot.structured.tools.compiled import CompiledTools


@dataclass(frozen=True)
class InputProcessor:
    """Refuses a bad request before it reaches the engine's loop. It may be used from any thread."""

    config: EngineConfig
    tokenizer: PreTrainedTokenizerBase
    vocabulary: Vocabulary
    eos_ids: frozenset[int]
    max_model_len: int
    max_draft_len: int  # 0 with speculation off
    lookup_factory: LookupFactory | None = None
    hash_lookahead: int = 0  # the scheduler's
    drafter_samples: bool = False  # as `Drafter.samples_tokens`

    @cached_property
    def compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.vocabulary)

    @cached_property
    def chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.config, self.max_model_len)

    @cached_property
    def _reasoning_start(self) -> ReasoningStart:
        is_default = self.config.reasoning_parser is not None
        encoder = self.chat_encoder  # not `self`: a cycle would keep the compile workers alive after `close`
        return ReasoningStart(self.tokenizer, self.vocabulary, is_default, lambda: encoder.reasoning_format)

    def encode_prompt(self, prompt: Any, params: Any) -> EncodedPrompt:
        return encode_prompt(self.tokenizer, prompt, params, max_model_len=self.max_model_len)

    def process(self, prompt: EncodedPrompt, given: SamplingParams) -> PendingRequest:
        request = RequestOutput(prompt.text, prompt.token_ids, [], RequestMetrics(time.perf_counter()))
        params = request_checks.resolve_params(given, self.config, self.vocabulary.size)
        self._check_prediction(params)
        request_checks.check_prompt(prompt.token_ids, params.min_tokens, self.max_model_len, self.vocabulary.size)
        constraint = None
        if prompt.tool_set is not None:
            constraint, options = split_for_tools(params.structured_outputs or {})
            prompt = replace(prompt, tool_set=replace(prompt.tool_set, options=options))
        elif params.structured_outputs is not None:
            constraint = Constraint(**params.structured_outputs)
        constrained = constraint is not None or prompt.tool_set is not None

        reader = self._reasoning_start.reader(prompt, params, constrained)
        markers = None
        if reader is not None:
            if prompt.reasoning_effort == "none":  # even if the template has no switch
                params.thinking_token_budget = 0
            if constrained or params.thinking_token_budget is not None:
                markers = self._reasoning_start.marker_tokens(reader)
            reader = reader.read_prompt(prompt.continued.encode()).reader

        samplings = self._sampling_metadata(params, len(prompt.token_ids), constrained)
        seqs = self._make_sequences(request, samplings, reader)
        for seq in seqs:
            seq.fields = new_recorder(params.structured_outputs, prompt.tool_set)
        return PendingRequest(seqs, constraint, self._compile(prompt, constraint, params), markers, prompt.continued)

    def _check_prediction(self, params: SamplingParams) -> None:
        if not params.prediction:
            return
        request_checks.check_prediction(params.prediction, self.tokenizer, self.max_model_len)
        if not (self.max_draft_len and params.speculation):
            warnings.warn("prediction has no effect while speculation is off", stacklevel=1)

    def _sampling_metadata(
        self, params: SamplingParams, prompt_length: int, constrained: bool
    ) -> list[SamplingMetadata]:
        """Returns one for each of the request's `n` sequences. They differ only in their seeds."""
        stop_ids, min_tokens = request_checks.resolve_stopping(params, constrained, self.eos_ids, self.max_model_len)
        with_seed = partial(
            SamplingMetadata,
            params=params,
            prompt_length=prompt_length,
            rule=self._verification_rule(params),
            stop_ids=stop_ids,
            min_tokens=min_tokens,
            constrained=constrained,
            bad_words=request_checks.tokenize_bad_words(params.bad_words, self.tokenizer, self.vocabulary.size),
        )
        request_seed = params.seed if params.is_seeded else None
        return [with_seed(seed=sample_seed(request_seed, index)) for index in range(params.n)]

    def _make_sequences(
        self, request: RequestOutput, samplings: list[SamplingMetadata], reasoning: ReasoningReader | None
    ) -> list[SequenceState]:
        """Makes the sequences, and gives the request an empty output for each."""
        params = samplings[0].params
        prompt = request.prompt_token_ids
        salt = _salt_digest(params.cache_salt)
        cache_scope = self._cache_scope(params, salt)
        prompt_index = None
        if self.lookup_factory is not None and params.speculation:
            prompt_index = self.lookup_factory.index_prompt(prompt, samplings[0])
        block_hashes: list[bytes] = []
        if cache_scope is not None and params.n > 1:  # or the scheduler would hash the prompt for each, in one step
            num_blocks = (len(prompt) - self.hash_lookahead) // BLOCK_SIZE
            extend_hashes(block_hashes, prompt, cache_scope, self.hash_lookahead, num_blocks)
        seqs = []
        for index, sampling in enumerate(samplings):
            output = CompletionOutput(index, logprobs=None if params.logprobs is None else [])
            request.outputs.append(output)
            seq = SequenceState(
                tokens=list(prompt),
                max_length=min(self.max_model_len, len(prompt) + (params.max_tokens or self.max_model_len)),
                max_draft_len=self.max_draft_len if params.speculation else 0,
                needs_host_sync=bool(params.logits_processors),
                cache_scope=cache_scope,
                block_hashes=list(block_hashes),
                keeps_cache=self.config.enable_prefix_caching,
                request=request,
                output=output,
                sampling=sampling,
                text=ReplyText(self.vocabulary, Detokenizer(params.stop, params.include_stop_str_in_output), reasoning),
                salt=salt,
                prompt_index=prompt_index,
            )
            seqs.append(seq)
        if params.prompt_logprobs is not None:  # the first sequence scores the prompt for all
            request.prompt_logprobs = [None]
            seqs[0].prompt_logprobs_start = 0
        return seqs

    def _cache_scope(self, params: SamplingParams, salt: bytes) -> bytes | None:
        if self.config.enable_prefix_caching:
            return salt
        # Even so a request's sequences share their prompt, under a scope of their own.
        return secrets.token_bytes(16) if params.n > 1 else None

    def _verification_rule(self, params: SamplingParams) -> Rule:
        speculative = self.config.speculative_config
        if speculative is None or params.temperature == 0:  # for greedy decoding the rules are all the same
            return Rule.COUPLED
        if speculative.verification != "auto":
            return Rule[speculative.verification.upper()]
        # Only the coupled rule gives one text for one seed. Of copied tokens, all rules accept as many as it does.
        return Rule.COUPLED if params.is_seeded or not self.drafter_samples else Rule.BLOCK

    def _compile(
        self, prompt: EncodedPrompt, constraint: Constraint | None, params: SamplingParams
    ) -> Future[CompiledGrammar] | Future[CompiledTools] | None:
        job = None if constraint is None else constraint.job
        timeout = self.config.max_compile_seconds
        schemas = [] if job is None or job.kind != "json" else [job.text]
        if prompt.tool_set is not None:
            schemas += map(repr, prompt.tool_set.schemas.values())
        may_quote = any(QUOTE_KEYWORD in text for text in schemas)
        source = _index_source(prompt, params) if may_quote else None
        if prompt.tool_set is not None:
            tools = self.compiler.submit_tools(prompt.tool_set, job, timeout)
            return self.compiler.submit_source(tools, source, timeout) if may_quote else tools
        if job is None:
            return None
        grammar = self.compiler.submit(job, timeout)
        return self.compiler.submit_source(grammar, source, timeout) if may_quote else grammar


def _index_source(prompt: EncodedPrompt, params: SamplingParams) -> Source | None:
    """The text that the request's quotes come from. A prompt of token ids has none of its own."""
    given = (params.structured_outputs or {}).get("source")
    text = prompt.source if given is None else given
    return None if text is None else Source(text)


def _salt_digest(cache_salt: str | None) -> bytes:
    """Hashes a salt differently from a block, so that no salt can pass for a prefix in another scope."""
    if cache_salt is None:
        return b""
    return hashlib.blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=20).digest()
