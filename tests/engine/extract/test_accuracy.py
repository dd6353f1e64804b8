"""Accuracy by field, and the threshold for a wanted precision."""

import random

import pytest

from surefoot.engine.extract.accuracy import Accuracy


@pytest.mark.parametrize("seed", range(3))
def test_the_threshold_is_the_lowest_that_reaches_the_precision(seed):
    rng = random.Random(seed)
    confidences = [round(rng.random(), rng.choice([2, 4, 9])) for _ in range(200)]
    values = [(confidence, rng.random() < confidence) for confidence in confidences]
    accuracy = Accuracy()
    for confidence, is_right in values:
        accuracy.add(
            {"a": "x"}, {"value": {"a": "x" if is_right else "y"}, "fields": {"/a": {"confidence": confidence}}}
        )

    for step in range(10_001):
        kept = [is_right for confidence, is_right in values if confidence >= step / 10_000]
        if sum(kept) / len(kept) >= 0.8:
            break
    assert accuracy.overall.threshold_for(0.8) == (step / 10_000, sum(kept) / len(kept), sum(kept) / 200)


def test_the_report():
    accuracy = Accuracy()
    value = {"a/b": True, "city": None, "tags": ["x", "y"], "unlabelled": 1}
    fields = {"/a~1b": {"confidence": 0.2}, "/tags/0": {"confidence": 0.9}, "/tags/1": {"confidence": 0.4}}
    accuracy.add({"a/b": 1, "city": None, "tags": ["x"]}, {"value": value, "fields": fields, "error": None})
    accuracy.add({"city": None, "tags": ["x"]}, {"value": None, "fields": {}, "error": "failed"})
    accuracy.add("Paris", {"value": value})
    accuracy.add(None, {"value": value})
    title, _, *table, advice, unscored = accuracy.report(0.9).splitlines()
    assert "2 rows" in title
    assert [line.split() for line in table] == [
        ["/a~1b", "1", "0.000", "0.000", "0.000", "none"],
        ["/city", "2", "0.500", "-", "-", "none"],
        ["/tags/*", "3", "0.333", "0.500", "0.500", "0.4001"],
        ["all", "fields", "6", "0.333", "0.333", "0.333", "0.4001"],
    ]
    assert advice.startswith("--min-confidence 0.4001 gives a precision of 1.000 and a recall of 0.333")
    assert unscored.startswith("1 rows were not scored")
