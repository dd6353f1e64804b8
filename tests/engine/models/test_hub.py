"""Loading from a hub that fails, or from its cache alone, and what is refused before the weights are fetched."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub import constants

from surefoot import LLM, ModelError
from surefoot.engine.models.weights.checkpoint import Checkpoint
from tests.helpers import mock_hub, tiny
from tests.helpers.mock_hub import NAME

EXTRA_STOP = 7
NEEDED_FILES = ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"]


@pytest.fixture
def hub(monkeypatch, tmp_path, target):
    folder = Path(shutil.copytree(target, tmp_path / "served"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tiny.EOS, EXTRA_STOP]}))
    with mock_hub.serve(monkeypatch, folder, tmp_path / "cache") as state:
        yield state


def load():
    """Reads every file that an engine needs, and returns the stop ids."""
    checkpoint = Checkpoint(NAME)
    assert checkpoint.weights.names
    return checkpoint.eos_ids


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def drop_from_cache(tmp_path, filename):
    [path] = tmp_path.glob(f"cache/*/snapshots/*/{filename}")
    path.unlink()


@pytest.mark.parametrize("filename", [*NEEDED_FILES, "chat_template.jinja"])
def test_a_503_is_not_a_missing_file(hub, filename):
    hub.failing.add(filename)
    with pytest.raises(ModelError, match=rf"{filename} is not in the cache, and the hub failed \(HTTP 503\)"):
        LLM(NAME)
    assert filename == "model.safetensors" or "model.safetensors" not in hub.asked
    hub.failing.clear()
    assert load() == {tiny.EOS, EXTRA_STOP}


@pytest.mark.parametrize("filename", NEEDED_FILES)
def test_offline_with_a_partial_cache(hub, monkeypatch, tmp_path, filename):
    load()
    drop_from_cache(tmp_path, filename)
    go_offline(monkeypatch)
    with pytest.raises(ModelError, match=f"{filename} is not in the cache, and .* HF_HUB_OFFLINE is set"):
        load()


def test_offline_without_the_template_is_a_warning_unless_the_weights_are_cached(hub, monkeypatch, tmp_path, caplog):
    load()
    drop_from_cache(tmp_path, "chat_template.jinja")  # as for a base model from a mirror, whose 404 leaves no mark
    go_offline(monkeypatch)
    assert load() == {tiny.EOS, EXTRA_STOP}
    assert "chat_template.jinja" not in caplog.text
    drop_from_cache(tmp_path, "model.safetensors")
    assert Checkpoint(NAME).eos_ids == {tiny.EOS, EXTRA_STOP}
    assert "may have a chat_template.jinja" in caplog.text


@pytest.mark.parametrize("failure", ["offline", "503"])
def test_a_whole_cache_needs_no_hub(hub, monkeypatch, tmp_path, tokenizer, failure):
    (hub.folder / "model.safetensors").unlink()
    tiny.save(hub.folder, tiny.random_model(len(tokenizer)), tokenizer, max_shard_size="100KB")
    (hub.folder / "generation_config.json").unlink()
    load()
    [mark] = tmp_path.glob("cache/*/.no_exist/*/model.safetensors")
    mark.unlink()  # as after `hf download`, which asks only for the files that there are
    if failure == "offline":
        go_offline(monkeypatch)
    hub.failing.add("*")
    assert load() == {tiny.EOS}


def test_a_mirrors_plain_404_is_a_missing_file(hub):
    hub.is_mirror = True
    (hub.folder / "generation_config.json").unlink()
    assert load() == {tiny.EOS}


def test_stop_ids_that_are_not_numbers_are_refused(hub):
    (hub.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ["7"]}))
    with pytest.raises(ModelError, match=r"eos_token_id .* is \['7'\]"):
        load()


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("mamba", "recurrent state"),
        pytest.param("gemma2", "caps its attention scores", marks=pytest.mark.slow),
        ("gpt_oss", "has attention sinks"),
        ("gpt_neo", "does not use transformers' attention interface"),
        ("stablelm", "do not pass their arguments on"),
    ],
)
@pytest.mark.parametrize("is_drafter", [False, True], ids=["target", "drafter"])
def test_an_architecture_is_refused_before_the_download(hub, target, family, reason, is_drafter):
    (hub.folder / "model.safetensors").unlink()  # or a failure here would build the model at its full size
    settings = {"num_hidden_layers": 24 if family == "gpt_neo" else 2}
    if family in ("gemma2", "gpt_oss"):  # with this setting, our own decoder leaves them to the transformers backend
        settings["rope_parameters"] = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    transformers.AutoConfig.for_model(family, **settings).save_pretrained(hub.folder)
    model, options = (target, {"speculative_config": tiny.drafting(NAME)}) if is_drafter else (NAME, {})
    with pytest.raises(ModelError, match=f"cannot run, as .*{reason}"):
        LLM(model, **options)
    assert not any("safetensors" in filename for filename in hub.asked)
