"""Command lines, config files and `LLM` keywords that were written for vLLM."""

import re
import shlex

import pytest

from surefoot import LLM, OptionError, SamplingParams
from surefoot.engine.cli.flags import Parser, add_model_argument, add_option_flags, read_options
from surefoot.engine.cli.main import main
from surefoot.engine.config import EngineConfig
from surefoot.engine.server import launch
from surefoot.engine.server.config import ServerConfig
from surefoot.engine.vllm import arguments
from surefoot.engine.vllm.options import VLLM_OPTIONS


def parse(line):
    parser = Parser()
    add_model_argument(parser)
    parser.add_argument("prompt")
    add_option_flags(parser)
    args = parser.parse_args(shlex.split(line))
    return args, *read_options(args)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("-tp 2 -q=int8", {"tensor_parallel_size": 2, "quantization": "int8"}),
        ("--max_model_len 32k --tokenizer=a_b", {"max_model_len": 32000, "tokenizer": "a_b"}),
        ("--max-model-len=32K --kv_cache_memory_bytes 2G", {"max_model_len": 32768, "kv_cache_memory_bytes": 2 << 30}),
        (
            "--max-model-len 1.5m --max-num-batched-tokens 1.001k",
            {"max_model_len": 1500000, "max_num_batched_tokens": 1001},
        ),
        ("--max-model-len auto", {}),
        ("--max-model-len -1", {}),
        ("--revision 32k", {"revision": "32k"}),
        ("--no_enable_prefix_caching --async_scheduling", {"enable_prefix_caching": False, "async_scheduling": True}),
        ("--disable-prefix-caching", {"enable_prefix_caching": False}),
        (
            "--speculative-config.method ngram -sc.num_speculative_tokens=3",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        ),
        (
            "--default-chat-template-kwargs.enable_thinking false --default_chat_template_kwargs.a.b c",
            {"default_chat_template_kwargs": {"enable_thinking": False, "a": {"b": "c"}}},
        ),
    ],
)
def test_other_spellings_of_our_flags(flags, options, caplog):
    for line in (f"{flags} model hi", f"hi --model model {flags}"):
        args, config, _ = parse(line)
        assert (args.model, args.prompt, config) == ("model", "hi", EngineConfig(**options))
    assert caplog.messages == []


@pytest.mark.parametrize("prompt", ["'-quick, now'", "'--swap_space is what?'", "-- -tp", "-- --max_model_len"])
def test_a_prompt_is_never_rewritten(prompt):
    args, _, params = parse(f"--thinking-token-budget 2k model {prompt}")
    assert (args.prompt, params.thinking_token_budget) == (shlex.split(prompt)[-1], 2000)


def test_flags_that_are_not_needed_get_one_line(caplog):
    args, config, _ = parse(
        "--enable-auto-tool-choice --swap-space 4 model --no-enable-chunked-prefill hi -pp 1 -O3 --no-enable-lora "
        "--kv_cache_dtype=auto --cudagraph-capture-sizes 1 2 4 --limit-mm-per-prompt.image 0 "
        "--structured-outputs-config.backend auto"
    )
    assert (args.model, args.prompt, config) == ("model", "hi", EngineConfig())
    [line] = caplog.messages
    assert "enable_auto_tool_choice (tools are always on); swap_space (" in line
    assert "pipeline_parallel_size (that value asks for nothing)" in line
    assert line.count("(") == 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--enable-lora", "vLLM's --enable-lora is not supported; give the adapter's folder as the model"),
        ("--lora-modules a=b c=d", "vLLM's --lora-modules is not supported"),
        ("-pp 2", "vLLM's --pipeline-parallel-size=2 is not supported; split the model with tensor_parallel_size"),
        ("--kv_cache_dtype fp8", "vLLM's --kv-cache-dtype='fp8' is not supported"),
        ("--hf-overrides.rope_theta 5", "vLLM's --hf-overrides is not supported; edit config.json"),
        ("--hf-token secret", "vLLM's --hf-token is not supported; set HF_TOKEN"),
        ("--enable-ep-weight-filter", "vLLM's --enable-ep-weight-filter is not supported; leave it out"),
        ("-q awq", "leave it out for a model that is quantized already"),
        ("--swap-space", "--swap-space needs a value"),
        ("--model", "--model needs a value"),
        ("--max-model-len 1.5K", "write 1.5k"),
        ("-sc off -sc.method ngram", "--speculative-config is given both whole and with dots"),
        ("-sc.a 1 -sc.a.b 2", "a in --speculative-config is given both whole and with dots"),
    ],
)
def test_what_is_lacking_or_malformed_is_refused_by_name(flags, message):
    with pytest.raises(OptionError, match=re.escape(message)) as refusal:
        parse(f"model hi {flags}")
    assert not re.search("did you mean|secret", str(refusal.value))


def test_serve_takes_a_config_file_of_vllms(tmp_path, monkeypatch, capfd):
    served = []
    monkeypatch.setattr(launch, "serve", lambda *given: served.append(given))
    path = tmp_path / "config.yaml"
    path.write_text(
        "model: org/name\nport: 0\nmax-model-len: 8K\nmax-body-bytes: 1m\nuvicorn-log-level: info\n"
        "no-enable-prefix-caching: true\nenable-lora: false\n"
    )
    assert main(["serve", "--config", str(path), "--disable-log-requests"]) == 0
    [line] = capfd.readouterr().err.splitlines()
    assert re.findall(r"(\w+) \(", line) == ["uvicorn_log_level", "enable_lora", "disable_log_requests"]
    [(model, config, _, server_config, _)] = served
    assert (model, config) == ("org/name", EngineConfig(max_model_len=8192, enable_prefix_caching=False))
    assert server_config.max_body_bytes == 10**6

    assert main(["serve", "other", "--config", str(path)]) == 0
    assert served[1][0] == "other"
    assert main(["serve"]) == 2
    assert "MODEL is required" in capfd.readouterr().err
    path.write_text("data-parallel-size: 4")
    assert main(["serve", "other", "--config", str(path)]) == 2
    assert "data_parallel_size=4 is not supported; serve several copies" in capfd.readouterr().err


def test_training_ignores_no_flag_of_vllms(tmp_path, capfd):
    """There --block-size would be meant for the head."""
    assert main(["train-head", "--model", "model", "--output", str(tmp_path), "--block_size", "4"]) == 2
    assert "unknown option '--block-size'" in capfd.readouterr().err


def test_keywords_of_llm_are_sorted_alike(target, caplog):
    with LLM(target, swap_space=4, kv_cache_dtype="auto", hf_overrides={}, seed=None, speculative_config="off") as llm:
        assert len(llm.generate("hi", SamplingParams(max_tokens=2, ignore_eos=True))[0].outputs[0].token_ids) == 2
    [line] = caplog.messages
    assert re.findall(r"(\w+) \(", line) == ["swap_space", "kv_cache_dtype", "hf_overrides", "seed"]
    with pytest.raises(OptionError, match="seed is not supported; give it in each SamplingParams"):
        LLM(target, seed=0)


def test_sampling_options_that_are_lacking_are_refused_by_name():
    assert SamplingParams(detokenize=True, best_of=None, spaces_between_special_tokens=False) == SamplingParams()
    with pytest.raises(OptionError, match="vLLM's spaces_between_special_tokens is not supported; leave it out"):
        SamplingParams(spaces_between_special_tokens=True)


def test_the_table_names_each_option_once_and_none_of_ours():
    groups = [*arguments.NOT_NEEDED.values(), *arguments.LACKING.values(), arguments.OTHERS.split()]
    assert sum(map(len, groups)) == len(VLLM_OPTIONS)
    assert VLLM_OPTIONS.keys().isdisjoint({*EngineConfig.model_fields, *ServerConfig.model_fields})
