"""A stream keeps its pace beside others' prompts and drafts. The clock is simulated: each row has a price."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from surefoot import LLM, SamplingParams
from surefoot.engine.inputs.prompts import EncodedPrompt
from tests.helpers import internals

LONG_PROMPT = [3 + index * 7 % 250 for index in range(1000)]
REPEATS = {"allowed_token_ids": [9], "max_tokens": 600}  # a reply whose drafts are always right


def pass_seconds(num_rows):
    """About SmolLM2-135M on two cores, with a sharper knee than the pacer's model has."""
    return (0.018**3 + (0.002 * num_rows) ** 3) ** (1 / 3) + 0.0003 * num_rows


class Simulated:
    def __init__(self, model, **options):
        self.llm = LLM(model, **options)
        self.engine = internals.engine(self.llm)
        self.seconds = 0.0
        self.rows = []  # of each pass
        network = internals.target_model(self.llm)
        forward = network.forward
        logits = network.logits

        def charged_forward(tokens, *rest):
            self.rows.append(len(tokens))
            self.seconds += pass_seconds(len(tokens))
            return forward(tokens, *rest)

        def charged_logits(hidden, *rest):
            self.seconds += 0.001 * len(hidden)
            return logits(hidden, *rest)

        def run(work):
            before = self.seconds
            result = work()
            timeline._keep(SimpleNamespace(seconds=self.seconds - before))
            timeline._blocked_seconds += self.seconds - before
            return result

        network.forward = charged_forward
        network.logits = charged_logits
        timeline = internals.device_state(self.llm).timeline
        timeline.run = run
        timeline.now = lambda: self.seconds
        internals.engine(self.llm).runner._last_launch_time = 0.0

    def add(self, prompt, is_streamed=False, **options):
        seqs = self.engine.add(EncodedPrompt(None, prompt), SamplingParams(ignore_eos=True, seed=0, **options))
        for seq in seqs:
            seq.is_streamed = is_streamed
        return seqs[0]

    def add_plain(self, is_streamed=True):
        plain = self.add([5, 6, 7], is_streamed, max_tokens=2000, speculation=False)
        for _ in range(10):
            self.engine.step()
        return plain

    def gaps_until_done(self, *seqs):
        """Returns the time that each step took."""
        times = [self.seconds]
        while not all(seq.request.finished for seq in seqs):
            self.engine.step()
            times.append(self.seconds)
        return [later - earlier for earlier, later in pairwise(times)]


def pace(gaps):
    """Steps a second, as a share of what a lone sequence has."""
    return len(gaps) / sum(gaps) * (pass_seconds(1) + 0.001)


@pytest.mark.parametrize("options", [{}, {"n": 16, "prompt_logprobs": 2}], ids=["plain", "logprobs"])
def test_a_long_prompt_leaves_a_stream_its_pace_and_gets_the_same_reply(long_target, options):
    alone = Simulated(long_target, speculative_config="off")
    expected = alone.add(LONG_PROMPT, is_streamed=True, max_tokens=1, **options)
    seconds_alone = sum(alone.gaps_until_done(expected))
    assert alone.rows[0] == 512  # nobody is decoding

    beside = Simulated(long_target, speculative_config="off")
    stream = beside.add_plain()
    costly = beside.add(LONG_PROMPT, max_tokens=1, **options)
    gaps = beside.gaps_until_done(costly)
    assert len(stream.output.token_ids) == 10 + len(gaps)
    assert max(gaps) < 0.25
    assert pace(gaps) > 0.55
    assert sum(gaps) < 2.5 * seconds_alone
    assert [output.token_ids for output in costly.request.outputs] == [
        output.token_ids for output in expected.request.outputs
    ]


def test_a_reply_that_is_not_streamed_limits_nothing(long_target):
    simulated = Simulated(long_target, speculative_config="off")
    simulated.add_plain(is_streamed=False)
    assert len(simulated.gaps_until_done(simulated.add(LONG_PROMPT, max_tokens=1))) == 2


def test_pacing_can_be_turned_off(long_target):
    simulated = Simulated(long_target, pace_streams=False)
    simulated.add_plain()
    assert len(simulated.gaps_until_done(simulated.add(LONG_PROMPT, max_tokens=1))) == 2


def test_a_short_prompt_is_not_held_back(long_target):
    simulated = Simulated(long_target, speculative_config="off")
    simulated.add_plain()
    assert len(simulated.gaps_until_done(simulated.add(LONG_PROMPT[:30], max_tokens=1))) == 1


@pytest.mark.parametrize(("num_clients", "prompt_length"), [(2, 200), (16, 40), (16, 200)])
def test_pacing_costs_many_streams_little_throughput(long_target, num_clients, prompt_length):
    seconds = {}
    for is_streamed in (False, True):
        simulated = Simulated(long_target, speculative_config="off", max_num_seqs=num_clients)
        seqs = [
            simulated.add([3 + index, *LONG_PROMPT[:prompt_length]], is_streamed, max_tokens=10 + index * 7 % 20)
            for index in range(2 * num_clients)
        ]
        seconds[is_streamed] = sum(simulated.gaps_until_done(*seqs))
    assert seconds[True] < 1.03 * seconds[False]


def test_long_drafts_leave_a_stream_its_pace(long_target):
    paces = {}
    tokens_per_step = {}
    for is_streamed in (False, True):
        simulated = Simulated(long_target)
        simulated.add_plain(is_streamed)
        gaps = simulated.gaps_until_done(simulated.add([5], **REPEATS))
        paces[is_streamed] = pace(gaps)
        tokens_per_step[is_streamed] = REPEATS["max_tokens"] / len(gaps)
    assert paces[False] < 0.5
    assert paces[True] > 0.7
    assert tokens_per_step[True] > 2


@pytest.mark.parametrize("num_streams", [1, 3])
def test_streams_that_all_gain_from_drafts_keep_them(long_target, num_streams):
    seconds = {}
    for is_streamed in (False, True):
        simulated = Simulated(long_target)
        seqs = [simulated.add([5 + index], is_streamed, **REPEATS) for index in range(num_streams)]
        seconds[is_streamed] = sum(simulated.gaps_until_done(*seqs))
    assert seconds[True] < 1.03 * seconds[False]


def test_a_series_of_short_drafted_replies_leaves_a_stream_its_pace(long_target):
    simulated = Simulated(long_target)
    simulated.add_plain()
    gaps = []
    for _ in range(30):
        gaps += simulated.gaps_until_done(simulated.add([8] * 15, max_tokens=16, allowed_token_ids=[8]))
        simulated.engine.step()  # in which the stream is alone
    assert max(simulated.rows) > 8
    assert pace(gaps[len(gaps) // 2 :]) > 0.65


def test_a_fixed_draft_length_is_kept(long_target):
    simulated = Simulated(long_target, speculative_config={"num_speculative_tokens": 12})
    simulated.add_plain()
    simulated.gaps_until_done(simulated.add([5], **REPEATS))
    assert simulated.rows[-20:-1] == [14] * 19
