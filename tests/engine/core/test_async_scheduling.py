"""What async scheduling must not cost. tests/e2e/test_seed_invariance.py shows that it leaves replies the same."""

import pytest

from surefoot import LLM, GenerationError, SamplingParams
from surefoot.engine.inputs.prompts import EncodedPrompt
from surefoot.spec_decode.plan import Mode
from surefoot.structured.backends.guidance_recognizer import GuidanceRecognizer
from surefoot.structured.matching.timer import MaskTimer
from tests.helpers import internals, tiny
from tests.helpers.proposers import force_modes

UNCONSTRAINED = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
CONSTRAINED = SamplingParams(temperature=0, max_tokens=40, structured_outputs={"regex": "[0-9]{50}"})
PROCESSED = UNCONSTRAINED.model_copy(update={"logits_processors": [lambda logits, _: logits]})


def tokens_after_twenty_steps(target, requests):
    engine = internals.engine(LLM(target, speculative_config="off", async_scheduling=True))
    seqs = [engine.add(EncodedPrompt(None, [token] * 3), params)[0] for token, params in enumerate(requests)]
    while len(engine.scheduler.waiting) < len(requests):
        engine.queue_ready_requests()
    for _ in range(20):
        engine.step()
    return [len(seq.output.token_ids) for seq in seqs]


def test_constrained_replies_take_every_step_and_always_leave_one_in_flight(target):
    assert tokens_after_twenty_steps(target, [UNCONSTRAINED, UNCONSTRAINED, CONSTRAINED]) == [19, 19, 19]
    assert tokens_after_twenty_steps(target, [CONSTRAINED] * 3) == [19, 19, 19]


def test_a_few_replies_with_processors_hold_up_no_others_and_many_are_not_held_up(target):
    assert tokens_after_twenty_steps(target, [UNCONSTRAINED, UNCONSTRAINED, PROCESSED]) == [19, 19, 10]
    assert tokens_after_twenty_steps(target, [UNCONSTRAINED, PROCESSED, PROCESSED]) == [19, 19, 19]


@pytest.mark.parametrize("speculative", ["off", "auto", "model"])
def test_the_forward_pass_is_launched_before_the_verifiers_masks_are_filled_in_one_call(
    target, drafter, monkeypatch, speculative
):
    configs = {"off": "off", "auto": {"num_speculative_tokens": 4}, "model": tiny.drafting(drafter, 4)}
    llm = LLM(target, speculative_config=configs[speculative], async_scheduling=True)
    force_modes(llm, lambda: Mode.DEVICE if speculative == "model" else Mode.HOST)
    monkeypatch.setattr(MaskTimer, "is_quick", True)  # or a busy machine would get a step's masks timed singly
    events = []

    def log(owner, name, event):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append(event) or method(*args))

    log(internals.target_model(llm), "forward", "forward")
    log(internals.target_model(llm), "logits", "sample")
    log(internals.runner(llm), "collect", "collect")
    log(GuidanceRecognizer, "compute_masks", "all masks")
    log(GuidanceRecognizer, "compute_mask", "one mask")
    schema = {"type": "array", "items": {"enum": ["red green", "the cat"]}, "minItems": 20}
    params = [SamplingParams(seed=seed, max_tokens=40, structured_outputs={"json": schema}) for seed in range(8)]
    engine = internals.engine(llm)
    seqs = [engine.add(EncodedPrompt(None, [5, 6]), each)[0] for each in params]
    while len(engine.scheduler.waiting) < len(seqs):
        engine.queue_ready_requests()
    engine.step()
    events.clear()
    for _ in range(5):
        engine.step()
    # Only lookups need the last step's tokens before the forward pass.
    start = ["collect", "forward"] if speculative == "auto" else ["forward", "collect"]
    assert events == [*start, "all masks", "sample"] * 5
    assert any(seq.request.speculation.drafted for seq in seqs) == (speculative != "off")


@pytest.mark.parametrize("key", [{"suffix_history_tokens": 1000}, {"combine": True}, {"method": "suffix"}])
def test_a_suffix_source_that_was_asked_for_still_drafts(target, key):
    llm = LLM(target, speculative_config={"num_speculative_tokens": 4, **key}, async_scheduling=True)
    _, again = (llm.generate("hi", UNCONSTRAINED)[0] for _ in range(2))
    assert again.speculation.accepted_by_source["suffix"] > 25


def test_drafts_that_were_not_made_do_not_loosen_the_next_bound(target):
    speculative = {"method": "suffix", "num_speculative_tokens": 9}
    engine = internals.engine(LLM(target, speculative_config=speculative, async_scheduling=True))
    [seq] = engine.add(EncodedPrompt(None, [1, 2, 3]), SamplingParams(seed=0, allowed_token_ids=range(50, 250)))
    engine.add(EncodedPrompt(None, [4]), SamplingParams(speculation=False, ignore_eos=True, max_tokens=20))
    inflight_counts = set()
    for _ in range(6):
        engine.step()
        inflight_counts.add(seq.num_inflight_tokens)
    assert inflight_counts == {3, 1}  # the prompt, and a token without drafts


def test_a_processors_error_outlives_the_chunk_before_it(target):
    def failing(logits, prefixes):
        raise KeyError("lost")

    llm = LLM(target, max_num_batched_tokens=16, async_scheduling=True)
    with pytest.raises(GenerationError) as caught:
        llm.generate(list(range(40)), SamplingParams(logits_processors=[failing]))
    assert isinstance(caught.value.__cause__, KeyError)
    assert tiny.is_empty(llm)
