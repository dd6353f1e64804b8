"""The ways to name a GGUF model: a file, shards, a folder, and a hub repository with a tag."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from surefoot import ModelError
from surefoot.engine.config import EngineConfig
from surefoot.engine.models.gguf.locate import find_gguf
from surefoot.engine.models.weights.names import absolute_name
from surefoot.engine.models.weights.opening import open_checkpoint, open_tokenizer
from surefoot.engine.startup.drafter import open_drafter
from tests.helpers import mock_hub, tiny

REPO = "someone/tiny-GGUF"
FILES = [
    "README.md",
    "config.json",
    "imatrix_maker.gguf",
    "mmproj-F16.gguf",
    "Tiny-Q4-1.5B-Q4_K_M.gguf",
    "Tiny-Q4-1.5B-Q4_K.gguf",
    "Tiny-Q4-1.5B-IQ4_XS.gguf",
    "Tiny-Q4-1.5B-UD-Q4_K_M.gguf",
    "Tiny-Q4-1.5B-UD-Q8_K_XL.gguf",
    "tiny.q5_0.gguf",
    "tiny.q5_0-00001-of-00002.gguf",
    "tiny.q5_0-00002-of-00002.gguf",
    "F16/Tiny-F16-00001-of-00002.gguf",
    "F16/Tiny-F16-00002-of-00002.gguf",
    "base-Q8_0.gguf",
    "chat-Q8_0.gguf",
]
CHOICES = "F16, IQ4_XS, Q4_K, Q4_K_M, Q5_0, UD-Q4_K_M, UD-Q8_K_XL, base-Q8_0, chat-Q8_0"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    folder = tmp_path / "served"
    (folder / "F16").mkdir(parents=True)
    for name in FILES:
        (folder / name).write_text(name)
    with mock_hub.serve(monkeypatch, folder, tmp_path / "cache") as state:
        state.lists_files = True
        yield state


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_K_M", FILES[4:5]),
        ("q4_k", FILES[5:6]),
        ("UD-Q4_K_M", FILES[7:8]),
        ("Q8_K_XL", FILES[8:9]),
        ("Q5_0", FILES[9:10]),
        ("F16", FILES[12:14]),
        ("chat-Q8_0", FILES[15:]),
        ("base-Q8_0.gguf", FILES[14:15]),
    ],
)
def test_a_tag_fetches_its_files_and_no_others(hub, tag, files):
    assert find_gguf(f"{REPO}:{tag}", None).read_text() == files[0]
    assert set(filter(None, hub.asked)) == set(files)
    assert find_gguf(f"{hub.folder}:{tag}", None) == hub.folder / files[0]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (REPO, f"has several GGUF files; choose one of {CHOICES}, as in {REPO}:F16"),
        (f"{REPO}:Q6_K", f"has no GGUF file for 'Q6_K'; choose one of {CHOICES},"),
        (f"{REPO}:Q8_0", "has several GGUF files for 'Q8_0'; choose one of base-Q8_0, chat-Q8_0,"),
    ],
)
def test_a_missing_or_wrong_tag_gets_the_choices(hub, name, cause):
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(name)
    assert not any(hub.asked)


@pytest.mark.parametrize("fault", ["offline", "failing"])
def test_a_cached_file_loads_without_the_hub(hub, save, monkeypatch, fault):
    save("served/tiny-Q6_K.gguf", split_max_tensors=8)
    names = open_checkpoint(f"{REPO}:Q6_K").weights.names
    hub.failing.add("*")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
    assert open_checkpoint(f"{REPO}:Q6_K").weights.names == names
    cause = "HF_HUB_OFFLINE is set" if fault == "offline" else r"the hub failed \(HTTP 503\)"
    with pytest.raises(ModelError, match=f"a GGUF file for 'Q4_K_M' is not in the cache, and .*{cause}"):
        open_checkpoint(f"{REPO}:Q4_K_M")


def test_a_folder_any_shard_and_a_file_with_no_suffix(tmp_path, save, model):
    expected = set(model.state_dict())
    save(split_max_tensors=8)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    for name in (tmp_path, tmp_path / "tiny-00003-of-00003.gguf", save("sha256-0123")):
        assert open_checkpoint(name).weights.names == expected


def test_a_folders_safetensors_come_before_its_gguf_file(tmp_path, save, target):
    path = Path(save("tiny-F32.gguf"))
    shutil.copytree(target, tmp_path, dirs_exist_ok=True)
    assert find_gguf(tmp_path, None) is None
    assert find_gguf(f"{tmp_path}:F32", None) == path


def test_names_for_another_working_directory(tmp_path, save, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.gguf").symlink_to(save())
    (tmp_path / "folder").mkdir()
    assert absolute_name("link.gguf") == str(tmp_path / "link.gguf")
    assert absolute_name("folder:Q8_0") == f"{tmp_path}/folder:Q8_0"
    assert absolute_name(f"{REPO}:Q8_0") == f"{REPO}:Q8_0"


def test_a_tag_passes_over_the_drafters_beside_a_model(tmp_path):
    for prefix in ("mtp-", "eagle3-", "dflash-", "dspark-", ""):
        (tmp_path / f"{prefix}Tiny-MTP-Q8_0.gguf").touch()
    assert find_gguf(f"{tmp_path}:Q8_0", None).name == "Tiny-MTP-Q8_0.gguf"
    for tag in ("mtp", "mtp-Tiny-MTP-Q8_0", "mtp-Tiny-MTP-Q8_0.gguf"):
        assert find_gguf(f"{tmp_path}:{tag}", None).name == "mtp-Tiny-MTP-Q8_0.gguf"


def test_the_hubs_architecture_is_refused_before_the_download(hub):
    hub.gguf = {"architecture": "mamba"}
    assert find_gguf(f"{REPO}:Q4_K_M", None)  # among several models, the hub may describe another
    for name in FILES[9:]:
        (hub.folder / name).unlink()
    hub.asked.clear()
    with pytest.raises(ModelError, match="has the architecture 'mamba'"):
        find_gguf(f"{REPO}:Q4_K", None)
    assert not any(hub.asked)
    assert find_gguf(f"{REPO}:Q4_K", None, for_tokenizer=True)
    for tag, hub.gguf in (("IQ4_XS", {"architecture": "clip"}), ("Q8_K_XL", None)):  # None is a 503
        assert find_gguf(f"{REPO}:{tag}", None)


def test_a_folders_tokenizer_comes_before_its_gguf_file(tmp_path, save):
    save()
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<mine>"])
    tokenizer.save_pretrained(tmp_path)
    assert "<mine>" in open_tokenizer(tmp_path).get_vocab()


def test_a_drafters_tokenizer_may_run_its_own_code(save, target, monkeypatch):
    checkpoint = open_checkpoint(target)
    calls = []
    monkeypatch.setattr(
        "surefoot.engine.models.weights.opening.open_tokenizer",
        lambda *arguments: calls.append(arguments) or checkpoint.tokenizer,
    )
    config = EngineConfig(tokenizer=target, trust_remote_code=True, speculative_config={"model": save()})
    open_drafter(config, checkpoint)
    assert [trusts for _, trusts in calls] == [True]
