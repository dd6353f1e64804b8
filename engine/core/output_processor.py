"""Gives a step's output to its sequence: text, grammar state, stop conditions, logprobs and statistics.

Tokens are appended one at a time, so a sequence stops exactly where plain decoding would, even inside a draft.
"""

import time
from collections.abc import Iterable

from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.fields.evidence import TokenEvidence
from surefoot.engine.outputs import Logprob
from surefoot.engine.worker.step_output import StepOutput
from surefoot.errors import one_line
from surefoot.kernels.types import Fault
from surefoot.sampling.logprobs import RankedToken
from surefoot.structured.matcher import Matcher

_LOOP_ADVICE = "allow null if the text may lack it, give it a maxLength or maxItems, or turn off detect_loops"


def append_outputs(seq: SequenceState, step: StepOutput, is_prefill: bool) -> None:
    """Appends a step's tokens until they run out or the sequence finishes."""
    if seq.output.index == 0:
        seq.request.num_cached_tokens = seq.num_cached_tokens or 0
    _append_prompt_logprobs(seq, step)
    num_kept = 0
    for index, token in enumerate(step.tokens):
        if seq.is_finished:
            break
        _record_token(seq, step, index)
        _append_token(seq, token, step.evidence[index] if step.evidence else None)
        num_kept += 1
    if step.fault and not seq.is_finished:
        seq.fail(_explain_fault(seq, step), step.processor_error)

    if num_kept:
        metrics = seq.request.metrics
        metrics.last_token_time = time.perf_counter()
        metrics.first_token_time = metrics.first_token_time or metrics.last_token_time
    if not is_prefill:
        _count_draft(seq, step, num_kept)


def _append_token(seq: SequenceState, token: int, evidence: TokenEvidence | None) -> None:
    """Appends a token to the sequence, its grammar and its text, and finishes the sequence if the token ends it."""
    params = seq.sampling.params
    vocabulary = seq.text.vocabulary
    matcher = seq.matcher
    seq.tokens.append(token)
    seq.output.token_ids.append(token)
    is_hidden = params.skip_special_tokens and token in vocabulary.special_ids
    token_bytes = b"" if is_hidden else vocabulary.token_bytes[token]

    if token in seq.sampling.stop_ids:
        _record_evidence(seq, evidence, b"")
        _finish_at_stop_token(seq, token, token_bytes)
        return
    answer = seq.text.answer_in(token)
    if answer != vocabulary.token_bytes[token]:
        token_bytes = answer
    if matcher is not None:
        if matcher.drops_space_of(token):
            token_bytes = token_bytes[1:]
        _advance_grammar(seq, matcher, token)
        if seq.is_finished:
            return

    _record_evidence(seq, evidence, token_bytes)
    in_tool_call = matcher is not None and matcher.may_be_calling
    may_stop = len(seq.output.token_ids) > params.min_tokens and not in_tool_call
    stop_string = seq.text.answer.push(token_bytes, may_stop)
    if stop_string:
        seq.finish("stop", stop_string)
    elif matcher is not None and matcher.loop is not None and matcher.options.close_within is None:
        seq.fail(f"{matcher.loop}; {_LOOP_ADVICE}")
    elif len(seq.tokens) >= seq.max_length:
        _finish_at_length(seq)


def _record_evidence(seq: SequenceState, evidence: TokenEvidence | None, written: bytes) -> None:
    if seq.fields is not None and evidence is not None:
        seq.fields.record(evidence, seq.text.vocabulary.token_bytes[evidence.token], written)


def _advance_grammar(seq: SequenceState, matcher: Matcher, token: int) -> None:
    if matcher.is_penalty_exempt(token):
        seq.constraint.penalty_exempt_tokens.append(token)
    if not matcher.consume_token(token):
        cause = matcher.failure or f"it refused token {token}, which its own mask allowed"
        seq.fail(f"the grammar failed ({cause}); simplify the constraint")


def _finish_at_stop_token(seq: SequenceState, token: int, token_bytes: bytes) -> None:
    _validate(seq)
    if seq.is_finished:
        return
    params = seq.sampling.params
    if params.include_stop_str_in_output and not seq.sampling.constrained:
        seq.text.close()  # first, as it may hold text back
        seq.text.answer.push(token_bytes, may_stop=False)
    if seq.constraint.was_changed_by_closing:
        seq.finish("length")
    else:
        seq.finish("stop", token if token in params.stop_token_ids else None)


def _finish_at_length(seq: SequenceState) -> None:
    must_be_complete = seq.matcher is not None and seq.matcher.options.close_within is not None
    if must_be_complete:
        _validate(seq)
    if not seq.is_finished:
        seq.finish("length")


def _validate(seq: SequenceState) -> None:
    """Fails the sequence if its reply does not fit the schema.

    The grammar should make this needless. It is here so that a bug in the grammar gives an error, not a wrong reply.
    """
    validator = seq.constraint.validator
    if validator is None:
        return
    problem = validator.validate(seq.constraint.answer_prefix + seq.text.close())
    if problem:
        seq.fail(f"the reply does not fit the schema ({problem}); simplify that part of the schema")


def _explain_fault(seq: SequenceState, step: StepOutput) -> str:
    where = f"after {len(seq.output.token_ids)} tokens"
    error = step.processor_error
    if error is not None:
        return f"a logits processor raised {type(error).__name__} {where} ({one_line(error)}); correct it"
    if seq.matcher is not None and seq.matcher.failure is not None:
        return f"the grammar failed {where} ({seq.matcher.failure}); simplify the constraint"
    if step.fault == Fault.EMPTY:
        return f"dead end {where}: the constraint and the sampling options leave no token; loosen one of them"
    return f"the logits are NaN or infinite {where}; check the model's weights, dtype and any logits processor"


def _record_token(seq: SequenceState, step: StepOutput, index: int) -> None:
    """Records the source and the logprobs of one of the step's tokens."""
    seq.token_sources.append(step.draft_sources[index] if index < step.num_accepted else "target")
    if index in step.changed_by_closing:
        seq.constraint.was_changed_by_closing = True
    output = seq.output
    if output.logprobs is not None:
        logprobs = _logprob_table(seq, step.logprobs[index])
        output.logprobs.append(logprobs)
        output.cumulative_logprob = (output.cumulative_logprob or 0.0) + logprobs[step.tokens[index]].logprob


def _append_prompt_logprobs(seq: SequenceState, step: StepOutput) -> None:
    scored = seq.request.prompt_logprobs
    if seq.prompt_logprobs_start is None or scored is None:
        return
    scored.extend(_logprob_table(seq, ranked) for ranked in step.prompt_logprobs)
    is_complete = len(scored) == seq.sampling.prompt_length
    seq.prompt_logprobs_start = None if is_complete else len(scored) - 1


def _logprob_table(seq: SequenceState, ranked: Iterable[RankedToken]) -> dict[int, Logprob]:
    token_bytes = seq.text.vocabulary.token_bytes
    return {token: Logprob(value, rank, token_bytes[token].decode(errors="replace")) for token, value, rank in ranked}


def _count_draft(seq: SequenceState, step: StepOutput, num_kept: int) -> None:
    # Draft tokens past the end of the reply were neither right nor wrong, so they are not counted.
    ended_in_draft = 0 < num_kept <= step.num_accepted and seq.output.finish_reason != "error"
    sources = step.draft_sources[:num_kept] if ended_in_draft else step.draft_sources
    seq.request.speculation.count_pass(sources, min(num_kept, step.num_accepted))
