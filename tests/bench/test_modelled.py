"""The modelled H100: its clock, and the engine that runs on it."""

import pytest

from surefoot.bench.modelled import __main__ as command
from surefoot.bench.modelled import device
from surefoot.bench.modelled.networks import start_modelled_engine
from surefoot.engine.selfcheck.timing import recording
from surefoot.engine.selfcheck.timing.engines import speculative_config
from surefoot.engine.selfcheck.timing.traffic import Traffic
from surefoot.structured.tokens.vocabulary import Vocabulary


@pytest.fixture
def idle_host(monkeypatch):
    """Stops the real clock, so that only modelled time passes."""
    monkeypatch.setattr(device.time, "perf_counter", lambda: 0.0)


def test_stages_queue_on_the_device_and_only_a_read_waits(idle_host):
    timeline = device.ModelledTimeline()
    replay = timeline.capture(lambda: timeline.charge(device.TARGET_LAYERS, num_rows=1))
    for _ in range(3):
        timeline.run(replay)
    assert timeline.now() == pytest.approx(3 * 40e-6)
    pass_seconds = (5080 + 560 + 4 + 30) * 1e-6
    assert timeline.wait_for(timeline.lap()) == pytest.approx(3 * pass_seconds)
    assert timeline.now() == pytest.approx(40e-6 + 3 * pass_seconds)


@pytest.mark.parametrize(
    ("config", "kind", "least", "most"),
    [("off", "text", 155, 165), ("head", "mixed", 300, 1500), ("dspark", "text", 280, 600)],
)
def test_the_engine_repeats_the_recording_at_the_modelled_speed(idle_host, config, kind, least, most):
    tokenizer, replies = recording.with_own_tokenizer(recording.read_recording(recording.BUILT_IN_RECORDING), 2000)
    vocabulary = Vocabulary.of(tokenizer, len(tokenizer))
    engine = start_modelled_engine(speculative_config(config), tokenizer, vocabulary, replies)
    traffic = Traffic(engine, replies, kind, batch_size=1, caches_prompts=False)
    traffic.run(400)  # which raises if a reply is not the recorded one
    figures = traffic.totals.figures()
    assert least < figures["tokens_per_second"] < most
    assert figures["graph_hit_rate"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"messages": []}', "is not a recording"),
        ("not JSON", "is not a recording"),
        ('{"prompt_ids": [1], "reply_ids": [2]}', "lacks the replies for json traffic"),
    ],
)
def test_a_file_that_cannot_be_replayed_is_refused(tmp_path, text, message):
    (tmp_path / "replies.jsonl").write_text(text)
    with pytest.raises(SystemExit, match=message):
        command.main(["--replies", str(tmp_path / "replies.jsonl")])
