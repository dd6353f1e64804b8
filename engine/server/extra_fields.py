"""Surefoot's own fields in a response of any API: `speculation`, `warnings` and `fields`."""

from collections.abc import Sequence

from surefoot.engine.core.sequence import SequenceState
from surefoot.engine.outputs import SpeculationStats
from surefoot.engine.server.config import MAX_WARNINGS
from surefoot.engine.server.protocol import Json

_NOTE_ORDER = {"dropped": 0, "annotation": 1, "narrowed": 2}


def speculation_stats(seqs: Sequence[SequenceState]) -> SpeculationStats:
    stats = SpeculationStats()
    for seq in seqs:
        if seq.output.index == 0:  # the sequences of one engine request share their statistics
            stats.add(seq.request.speculation)
    return stats


def speculation_field(seqs: Sequence[SequenceState]) -> Json:
    stats = speculation_stats(seqs)
    return {"speculation": vars(stats) | {"mean_acceptance_length": stats.mean_acceptance_length}}


def reply_fields(seq: SequenceState) -> Json:
    """The report on each value of a finished reply, by its JSON pointer. Empty unless it was asked for."""
    fields = seq.output.fields
    return {} if fields is None else {"fields": {pointer: vars(report) for pointer, report in fields.items()}}


def warnings_field(seqs: Sequence[SequenceState], lowered_max_tokens: int | None = None) -> Json:
    """The notes on the constraint, the gravest first, and any cut by the limit on logprobs. Empty if there are none."""
    # The prompts share one constraint, but some may not have been given its notes yet.
    notes = max((seq.request.schema_notes for seq in seqs), key=len)
    in_order = sorted(dict.fromkeys(notes), key=lambda note: _NOTE_ORDER.get(note.kind, 1))
    warnings = [str(note) for note in in_order[:MAX_WARNINGS]]
    if len(in_order) > MAX_WARNINGS:
        warnings.append(f"{len(in_order) - MAX_WARNINGS} more notes; `surefoot check-schema` lists them all")
    if lowered_max_tokens and any(seq.output.finish_reason == "length" for seq in seqs):
        warnings.append(
            f"replies were held to {lowered_max_tokens} tokens by max_response_logprobs; "
            "lower n or the number of logprobs, or raise that limit"
        )
    return {"warnings": warnings} if warnings else {}
