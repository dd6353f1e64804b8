"""A GGUF file in each command, over two ranks, and as the target of an EAGLE head."""

import json

import jsonschema
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from surefoot import LLM, ModelError
from surefoot.engine.cli.main import main
from tests import ON_GPU
from tests.helpers import gguf_files, tiny
from tests.helpers.logits import target_logits
from tests.helpers.serving import Server


@pytest.fixture
def run(capfd):
    """Runs a command that must succeed, and returns its stdout."""

    def command(*arguments):
        status = main(list(map(str, arguments)))
        out, err = capfd.readouterr()
        assert status == 0, err
        return out

    return command


@pytest.fixture
def workload(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(json.dumps({"messages": tiny.user(f"the cat {number}")}) for number in range(12)))
    return path


@pytest.mark.slow
def test_generate_and_check_schema(run, packed, target, tmp_path):
    path, _ = packed
    schema = tmp_path / "pet.json"
    schema.write_text(json.dumps(tiny.SMALL_PET))
    common = "generate", path, "Describe her.", "--schema", schema, "--seed", 1
    out = run(*common, "--speculative-config", json.dumps({"model": path}))
    jsonschema.validate(json.loads(out), tiny.SMALL_PET)
    assert run(*common, "--tokenizer", target, "--speculative-config", "off") == out
    assert run("check-schema", schema, "--model", path).startswith("backend:")


@pytest.mark.slow
def test_serve_gives_the_librarys_reply(run, packed):
    path, _ = packed
    with Server(path) as server:
        reply = server.chat(messages=tiny.user("the cat"), temperature=0, max_tokens=8).choices[0].message.content
    assert f"{reply}\n" == run("generate", path, "the cat", "--temperature", 0, "--max-tokens", 8)


@pytest.mark.slow
def test_bench(run, packed, workload, tmp_path, monkeypatch):
    monkeypatch.setattr("surefoot.bench.offline.plot.save_plot", lambda *_: None)
    output = tmp_path / "out.json"
    run("bench", packed[0], "--workload", workload, "--output", output, "--max-tokens", 4, "--num-prompts", 2)
    [report] = json.loads(output.read_text())["runs"]
    assert report["order"] == "alternating"
    assert report["configs"][1]["check"] == {"promised": True, "compared": 2, "mismatches": []}


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs a GPU for each rank")
def test_two_ranks_read_shards_and_cut_blocks_in_half(tmp_path, tokenizer):
    model = gguf_files.wide_model(len(tokenizer))
    path = gguf_files.save(tmp_path / "a.gguf", model, tokenizer, gguf_files.PACKED_TYPES, split_max_tensors=8)
    tokens = torch.arange(30)
    with LLM(path, tensor_parallel_size=2, speculative_config="off", num_kv_blocks=16) as llm:
        logits = target_logits(llm, tokens, 30).cpu()
    with torch.no_grad():
        expected = model(tokens[None]).logits[0]
    assert (logits - expected).norm() < 0.05 * expected.norm()  # the activations are rounded to 8 bits


@pytest.mark.slow
@pytest.mark.parametrize("trained_on", ["folder", "file"])
def test_a_head_is_for_a_model_and_its_quantized_copies(run, workload, tmp_path, tokenizer, caplog, trained_on):
    def copies(name, seed):
        model = gguf_files.wide_model(len(tokenizer), seed=seed)
        folder = tiny.save(tmp_path / name, model, tokenizer)
        return {"folder": folder, "file": gguf_files.save(tmp_path / f"{name}.gguf", model, tokenizer, [Type.Q4_0])}

    own = copies("own", seed=0)
    other = copies("other", seed=1)
    head = tmp_path / "head"
    flags = "--generated", 0, "--max-tokens", 4, "--epochs", 1, "--draft-vocab-size", 32
    run("train-head", own[trained_on], "--prompts", workload, "--output", head, *flags)
    speculative = {"model": head, "num_speculative_tokens": 2, "combine": False}
    for kind in own:
        assert LLM(own[kind], speculative_config=speculative).generate("the")[0].speculation.drafted > 0
        with pytest.raises(ModelError, match="trained on other weights"):
            LLM(other[kind], speculative_config=speculative)

    config = json.loads((head / "config.json").read_text())
    del config["surefoot_target_norm_fingerprint"]  # as in a head from an earlier release
    (head / "config.json").write_text(json.dumps(config))
    assert "no record" not in caplog.text
    LLM(own["file" if trained_on == "folder" else "folder"], speculative_config=speculative)
    assert "no record by which to check" in caplog.text
