"""The lookup drafters, and how they combine with a drafter. The target is made to write a script, so that what can be
foreseen is known."""

import json
import random

import pytest

from surefoot import LLM, OptionError, SamplingParams
from surefoot.spec_decode.lookup.suffix import SuffixDrafter
from surefoot.spec_decode.lookup.suffix_index import MAX_MATCH_LENGTH, History, SuffixIndex, as_text, search
from tests.helpers import internals, random_schemas, tiny
from tests.helpers.proposers import watch_drafts

ORDER = {
    "type": "object",
    "properties": {
        "customer": {"type": "object", "properties": {"surname": {"type": "string"}}, "required": ["surname"]},
        "priority": {"enum": ["overnight", "economy"]},
        "quantities": {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2},
        "wrapped": {"type": "boolean"},
    },
    "required": ["customer", "priority", "quantities", "wrapped"],
    "additionalProperties": False,
}
VALUE = {"customer": {"surname": "Quixote"}, "priority": "economy", "quantities": [417, 52], "wrapped": True}
PROMPT = "Mr Quixote wants, by economy post, 417 and 52."
STORY = "Zebras graze; quick jackals vex my big dwarf sphinx."


def engine(target, length=60, **config):
    return LLM(target, speculative_config={"num_speculative_tokens": length, **config})


def scripted(llm, prompt, text, **options):
    script = [*llm.get_tokenizer().encode(text), tiny.EOS]
    [result] = llm.generate(
        prompt, SamplingParams(temperature=0, logits_processors=[tiny.following(script)], **options)
    )
    assert result.outputs[0].token_ids == script
    return result.speculation


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}])
def test_json_is_foreseen_from_its_schema_its_layout_and_the_prompt(target, layout):
    text = json.dumps(VALUE, **layout)
    stats = scripted(engine(target), PROMPT, text, structured_outputs={"json": ORDER})
    assert stats.target_passes <= 7 < len(text) / 12
    assert stats.accepted_by_source["grammar"] > 55
    assert stats.accepted_by_source["suffix"] >= len("uixote")


@pytest.mark.parametrize(
    ("constraint", "text", "passes"),
    [
        ({"choice": ["the cat sat on the mat", "red green blue"]}, "red green blue", 1),
        ({"regex": "the cat is [0-9], the mat is [0-9] long"}, "the cat is 4, the mat is 7 long", 3),
        ({"grammar": 'root ::= "SELECT " [a-z] " FROM the cat"'}, "SELECT q FROM the cat", 2),
        ({"json": {"const": STORY * 4}}, json.dumps(STORY * 4), 5),
        ({"json": {"type": "string", "pattern": "^Zebras graze[0-9] on the mat$"}}, '"Zebras graze4 on the mat"', 2),
        ({"json": {"properties": {"a" * 95: {}, "a" * 95 + '"b': {}}}}, json.dumps({"a" * 95 + '"b': 1}), 8),
    ],
)
def test_forced_text_is_drafted_in_the_tokenizers_own_tokens(target, constraint, text, passes):
    assert scripted(engine(target), "?", text, structured_outputs=constraint).target_passes <= passes


def test_a_quote_is_drafted_from_a_source_that_is_not_in_the_prompt(target):
    value = 'Quetzalcoatl Xiuhtecuhtli-"Huitzilopochtli" ' + " ".join(f"Tezcatlipoca{index}" for index in range(8))
    constraint = {"json": {"type": "string", "x-quote": True}, "source": f"Ask {value}. " + STORY * 400}
    stats = scripted(engine(target), "?", json.dumps(value), structured_outputs=constraint)
    assert stats.accepted_by_source["suffix"] > 0.7 * len(value)
    assert stats.target_passes < len(value) / 8


def test_json_is_followed_past_thinking_and_from_a_continued_message(target):
    llm, text, constraint = engine(target), json.dumps(VALUE), {"json": ORDER}
    thinking = scripted(llm, PROMPT, '"{[.</think>' + text, structured_outputs=constraint, reasoning_end="</think>")
    assert thinking.accepted_by_source["grammar"] > 55
    params = SamplingParams(
        temperature=0,
        structured_outputs=constraint,
        logits_processors=[tiny.following(llm.get_tokenizer().encode(text[27:]))],
    )
    chat = [*tiny.user(PROMPT), {"role": "assistant", "content": text[:27]}]
    assert llm.chat(chat, params, continue_final_message=True)[0].speculation.target_passes <= 5


@pytest.mark.parametrize("method", ["auto", "ngram", "draft_model"])
def test_no_illegal_draft_reaches_the_target(target, drafter, method, monkeypatch):
    # A late mask is empty and stops the drafts, so a pause of the process must not make one late.
    for limit in ("draft_masks.MASK_SECONDS", "draft_masks.MIN_MASK_SECONDS", "matching.slow_masks.MIN_MASK_SECONDS"):
        monkeypatch.setattr(f"surefoot.structured.{limit}", 60)
    llm = engine(target, 6, method=method, combine=True, **({"model": drafter} if method == "draft_model" else {}))
    checked = []

    def check(batch, seq_idx, draft, _sources):
        for offset, token in enumerate(draft):
            checked.append(batch.masks.seqs[seq_idx].mask_at(offset).mask[token // 32] >> token % 32 & 1)

    watch_drafts(llm, check)
    schemas = [random_schemas.schema(random.Random(seed)) for seed in range(30)]
    params = [SamplingParams(seed=1, max_tokens=40, structured_outputs={"json": schema}) for schema in schemas]
    llm.generate(['{"a": [1, "b", {"c": null}]} ' * 2] * len(params), params)
    assert len(checked) > 300
    assert all(checked)


def test_one_draft_takes_keys_copies_and_model_tokens_and_spares_the_model(target):
    config = {"method": "draft_model", "model": target}
    value = {**VALUE, "quantities": [417, 9]}
    results = {}
    for combine in (True, False):
        llm = engine(target, **config, combine=combine)
        for salt in "abcdefgh":  # until it has learnt how sure each kind of lookup is
            scripted(llm, PROMPT, json.dumps(value), structured_outputs={"json": ORDER}, cache_salt=salt)
        network, passes = internals.draft_network(llm), []
        logits = network.logits
        network.logits = lambda *args, passes=passes, logits=logits: passes.append(1) or logits(*args)
        results[combine] = scripted(llm, PROMPT, json.dumps(value), structured_outputs={"json": ORDER}), len(passes)
    (combined, few), (single, many) = results[True], results[False]
    assert (combined.accepted_by_source.keys(), single.drafted_by_source.keys()) == (
        {"grammar", "suffix", "model"},
        {"model"},
    )
    assert combined.target_passes <= 3
    assert few < many / 2
    assert combined.accepted == sum(combined.accepted_by_position) == sum(combined.accepted_by_source.values())
    assert combined.drafted == sum(combined.drafted_by_position) == sum(combined.drafted_by_source.values())


def test_earlier_replies_and_cached_prefixes_serve_only_their_own_salt(target):
    llm, prompt = engine(target, method="suffix"), list(range(2, 40))
    passes = [scripted(llm, prompt, STORY, cache_salt=salt).target_passes for salt in ("a", "b", None, "a", None)]
    assert min(passes[:3]) > 35
    assert max(passes[3:]) == 1
    reused = [llm.generate(prompt, SamplingParams(max_tokens=1, cache_salt=salt))[0] for salt in ("c", "b")]
    assert [result.num_cached_tokens for result in reused] == [0, 32]
    for forgetful in (
        engine(target, method="suffix", suffix_history_tokens=0),
        LLM(target, speculative_config={"num_speculative_tokens": 9}, enable_prefix_caching=False),
    ):
        assert min(scripted(forgetful, prompt, STORY).target_passes for _ in range(2)) > 35


def test_a_seeded_ratio_test_never_sees_a_reply_made_from_its_own_noise(target):
    llm = engine(target, method="suffix", verification="rejection")
    first, second = (llm.generate([5, 6], SamplingParams(seed=3, max_tokens=30, ignore_eos=True))[0] for _ in range(2))
    assert second.speculation.accepted < 10 < len(first.outputs[0].token_ids)


@pytest.mark.parametrize("config", [{}, {"method": "ngram"}, {"method": "suffix"}])
def test_a_prediction_is_followed_and_found_again_after_an_edit(target, config):
    stats = scripted(engine(target, **config), "Edit:", STORY.replace("jackals", "X"), prediction=STORY)
    assert stats.target_passes <= 5
    assert stats.accepted_by_source["prediction"] > 30


def test_a_prediction_that_cannot_be_used_is_reported(plain):
    with pytest.warns(UserWarning, match="speculation is off"):
        plain.generate("a", SamplingParams(max_tokens=2, prediction={"type": "content", "content": "b"}))
    for length in (300, 100_000):
        with pytest.raises(OptionError, match="prediction is longer"):
            plain.generate("a", SamplingParams(prediction="z" * length))


def test_a_lookup_drafter_that_fails_costs_only_its_drafts(plain, target, monkeypatch, caplog):
    monkeypatch.setattr(SuffixDrafter, "lookup", lambda *_: 1 / 0)
    params = SamplingParams(temperature=0, max_tokens=9)
    assert engine(target).generate("abab", params)[0].outputs == plain.generate("abab", params)[0].outputs
    assert caplog.text.count("without lookup drafts") == 1


@pytest.mark.parametrize("seed", range(300))
def test_the_index_agrees_with_a_naive_search(seed):
    rng = random.Random(seed)
    text = [rng.randrange(12) for _ in range(rng.randint(1, 30))]
    suffix = [rng.randrange(12), *text[rng.randrange(len(text)) :][: rng.randint(0, 9)]]
    index = SuffixIndex()
    index.add_text(as_text(text))
    matches = [
        (length, text[end])
        for end in range(len(text))
        for length in range(1, min(end, len(suffix)) + 1)
        if text[end - length : end] == suffix[-length:]
    ]
    assert index.search(as_text(suffix)).longest == search(as_text(text), as_text(suffix)).longest
    found = next(index.search(as_text(suffix)).continuations(), None)
    assert found == next(search(as_text(text), as_text(suffix)).continuations(), None)
    assert (found is None) == (not matches)
    if found is not None:
        assert (found.match_length, found.token) in matches
        assert found.match_length >= 0.8 * max(matches)[0]


def test_the_commonest_continuation_wins():
    index = SuffixIndex()
    for last in (7, 7, 7, 8):
        index.add_text(as_text([1, 2, 3, last, 10 * last]))
    assert list(index.search(as_text([9, 1, 2, 3])).continuations()) == [(7, 3, 3, 4), (70, 4, 3, 3)]


def test_history_is_bounded_and_keeps_the_latest():
    history, rng = History(500), random.Random(0)
    texts = [[rng.randrange(9999) for _ in range(rng.choice([30, 30, 900]))] for _ in range(60)]
    for text in texts:
        history.add(as_text(text), b"")
        assert len(history) <= 500
        assert (
            next(history.search(as_text(text[:MAX_MATCH_LENGTH]), b"").continuations()).token == text[MAX_MATCH_LENGTH]
        )
    assert not history.search(as_text(texts[0][:8]), b"").found


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"method": "eagle3"}, "needs a drafter"),
        ({"method": "suffix", "model": "x"}, "'model'"),
        ({"method": "suffix", "prompt_lookup_max": 3}, "'prompt_lookup_max'"),
        ({"method": "ngram", "suffix_history_tokens": 9}, "'suffix_history_tokens'"),
        ({"model": "x", "combine": False, "suffix_history_tokens": 9}, "'suffix_history_tokens'"),
        ({"method": "draft_model", "model": "x", "rope_theta": 9}, "'rope_theta'"),
        ({"method": "eagle", "model": "x", "eagle_aux_hidden_state_layer_ids": [1]}, "eagle3"),
    ],
)
def test_an_option_that_its_method_would_not_use_is_refused(config, complaint):
    with pytest.raises(OptionError, match=complaint):
        LLM("unread", speculative_config=config)
