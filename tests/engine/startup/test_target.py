"""The options that replace the model's chat template, or adopt its recommended sampling."""

import json
import re
import shutil

import pytest

from surefoot import LLM, OptionError, SamplingParams
from surefoot.engine.cli.main import main
from surefoot.engine.config import EngineConfig
from surefoot.engine.inputs.request_checks import resolve_params
from surefoot.engine.server.protocol import ChatRequest
from surefoot.engine.server.sampling_params import chat_params
from surefoot.engine.startup.target import open_target, with_generation_config
from tests.helpers import gguf_files, tiny

TEMPLATE = "{% for message in messages %}\n«{{ message.content }}»\n{% endfor %}\nA:"
RECOMMENDED = {"do_sample": True, "temperature": 0.6, "top_k": 3, "top_p": 1.0, "max_new_tokens": 7}


@pytest.fixture(scope="module")
def recommending(tmp_path_factory, target):
    folder = shutil.copytree(target, tmp_path_factory.mktemp("recommending") / "model")
    (folder / "generation_config.json").write_text(json.dumps(RECOMMENDED))
    return folder


def sampling_defaults(model, **options):
    config = EngineConfig(**options)
    return with_generation_config(config, open_target(model, config)).sampling_defaults


def test_chats_go_through_the_given_template(target):
    with LLM(target, chat_template=TEMPLATE, speculative_config="off") as llm:
        [result] = llm.chat(tiny.user("hi"), SamplingParams(max_tokens=1))
    assert result.prompt == "«hi»\nA:"
    assert open_target(target, EngineConfig()).tokenizer.chat_template != TEMPLATE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("a.jinja", TEMPLATE), ("a.json", json.dumps({"chat_template": TEMPLATE}))])
def test_a_template_file_is_read_however_it_was_saved(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    assert EngineConfig(chat_template=str(tmp_path / name)).chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.jinja", "cannot read the chat template file 'absent.jinja'"),
        ("notes.txt", "the chat template file 'notes.txt' never reads `messages`"),
        ("config.json", "has no text under the key chat_template"),
        ("{{ .Prompt }}", "chat_template never reads `messages`"),
        ("{% for m in messages %}\n{{ m.content }", "not valid Jinja at line 2"),
        ("{{ messages | nonsense }}", "No filter named 'nonsense'"),
    ],
)
def test_a_bad_template_is_refused(target, tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("some messages")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(OptionError, match=re.escape(message)):
        LLM(target, chat_template=source)


def test_a_gguf_file_takes_a_template_and_recommends_sampling(tmp_path, tokenizer):
    metadata = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    path = gguf_files.save(tmp_path / "m.gguf", gguf_files.wide_model(len(tokenizer)), tokenizer, metadata=metadata)
    assert open_target(path, EngineConfig(chat_template=TEMPLATE)).tokenizer.chat_template == TEMPLATE
    assert sampling_defaults(path, generation_config="auto") == {"temperature": 0.7, "top_k": 20}


def test_auto_samples_as_the_model_recommends(recommending, plain, capfd):
    recommended = SamplingParams(temperature=0.6, top_k=3, max_tokens=7)
    expected = tiny.reply_of(plain.chat(tiny.user("hi"), recommended.model_copy(update={"seed": 1})))
    with LLM(recommending, generation_config="auto", speculative_config="off") as llm:
        assert llm.get_default_sampling_params() == recommended
        assert tiny.reply_of(llm.chat(tiny.user("hi"), SamplingParams(seed=1))).token_ids == expected.token_ids
        greedy = plain.parse("hi", str, SamplingParams(temperature=0, max_tokens=7), allow_cut_short=True)
        assert llm.parse("hi", str, allow_cut_short=True) == greedy
    assert main(["generate", str(recommending), "hi", "--seed", "1", "--generation-config", "auto"]) == 0
    assert capfd.readouterr().out == expected.text + "\n"


def test_what_a_request_sets_stays_even_at_its_usual_default():
    config = EngineConfig(override_generation_config={"temperature": 0.6, "top_p": 0.9, "max_new_tokens": 7})
    given = SamplingParams(temperature=1, min_tokens=9)
    params = resolve_params(given, config, vocab_size=100)
    assert (params.temperature, params.top_p, params.max_tokens) == (1, 0.9, 9)
    given.top_p = 1
    assert resolve_params(given, config, vocab_size=100).top_p == 1


def test_the_recommendation_is_only_announced_by_default(recommending, target, caplog):
    assert sampling_defaults(recommending) == {}
    [line] = caplog.messages
    assert line.startswith("the model recommends temperature=0.6, top_k=3; set generation_config to auto")
    assert sampling_defaults(recommending, generation_config="vllm") == sampling_defaults(target) == {}
    assert caplog.messages == [line]


def test_overrides_go_over_a_folders_generation_config(target, recommending):
    overrides = {"top_k": 0, "min_p": 0.1, "max_new_tokens": None}
    defaults = sampling_defaults(target, generation_config=recommending, override_generation_config=overrides)
    assert defaults == {"temperature": 0.6, "top_k": 0, "min_p": 0.1}


def test_a_recommendation_out_of_range_matters_only_under_auto(target, tmp_path):
    folder = shutil.copytree(target, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 5}')
    assert sampling_defaults(folder) == {}
    with pytest.raises(OptionError, match=r"temperature cannot be 5.*override_generation_config"):
        sampling_defaults(folder, generation_config="auto")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generation_config": "atuo"}, "give auto, off, or a folder or file that exists"),
        ({"override_generation_config": {"num_beams": 4}}, "'num_beams' is not a sampling default"),
        ({"override_generation_config": {"top_p": 7}}, "in override_generation_config, top_p cannot be 7"),
    ],
)
def test_bad_sampling_defaults_are_refused(options, message):
    with pytest.raises(OptionError, match=re.escape(message)):
        EngineConfig(**options)


@pytest.mark.parametrize(("fields", "top_p"), [({}, 0.9), ({"top_p": None}, 0.9), ({"top_p": 1}, 1)])
def test_an_http_request_gets_the_defaults_for_what_it_leaves_out(fields, top_p):
    config = EngineConfig(override_generation_config={"top_p": 0.9, "top_k": 5, "temperature": 0.6})
    given = chat_params(ChatRequest(messages=tiny.user("hi"), **fields), {"temperature": 0.3})
    params = resolve_params(given, config, vocab_size=100)
    assert (params.top_p, params.top_k, params.temperature) == (top_p, 5, 0.3)
