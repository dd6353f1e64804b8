"""What has been released keeps working: exports, options, commands, routes, fields and metrics.

released_surface.json is a snapshot of the last release. Additions pass. A removal, a rename, a changed default, a moved
positional parameter or a new required one fails, with a line that names it.

To extend the snapshot at a release, once these tests pass, serve any chat model from the release's checkout and record:

    surefoot serve MODEL --speculative-config '{"num_speculative_tokens": 3}' &
    python -P tests/helpers/surface.py http://127.0.0.1:8000 > tests/e2e/released_surface.json

Apart from the release's number, its diff should only add lines and choices. Never retake it to make a failure go away.
"""

import json
from pathlib import Path

import pytest

from tests import ON_GPU
from tests.helpers import surface

ROOT = Path(__file__).parents[2]
RELEASED = json.loads(Path(__file__).with_name("released_surface.json").read_text(encoding="utf-8"))


def assert_still_works(section, current):
    assert RELEASED["format_version"] == surface.FORMAT_VERSION
    changes = surface.breaking_changes(RELEASED[section], current)
    assert not changes, "\n".join([f"this breaks users of {RELEASED['release']}:", *changes])


def test_exports_keep_their_signatures_and_attributes():
    assert_still_works("exports", surface.read_exports())


@pytest.mark.skipif(ON_GPU, reason="on a GPU, conftest.py changes the default of batch_invariant")
def test_options_keep_their_defaults_and_choices():
    assert_still_works("options", surface.read_options())


@pytest.mark.skipif(ON_GPU, reason="on a GPU, conftest.py changes the default of batch_invariant")
def test_commands_keep_their_flags():
    assert_still_works("commands", surface.read_commands())


def test_benchmark_scripts_keep_their_flags():
    assert_still_works("scripts", surface.read_scripts(RELEASED["scripts"]))


def test_every_script_in_the_docs_exists():
    documented = surface.documented_scripts(ROOT)
    assert list(surface.read_scripts(documented)) == documented


def test_routes_keep_their_request_fields(server):
    assert_still_works("requests", surface.read_requests(server.url))


def test_responses_keep_their_fields(server):
    assert_still_works("responses", surface.read_responses(server.url))


def test_metrics_keep_their_names_and_labels(server):
    assert_still_works("metrics", surface.read_metrics(server.url))


PROMPT = {"required": True, "position": 0}
MODE = {"default": "a", "choices": ["a", "b"]}


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ({"f": {"prompt": PROMPT, "mode": MODE, "new": {"default": 1}}, "g": {"x": PROMPT}}, []),
        ({"f": {"prompt": {"default": "", "position": 0}, "mode": MODE | {"choices": ["a", "b", "c"]}}}, []),
        ({}, ["f is gone"]),
        ({"f": {"text": PROMPT, "mode": MODE}}, ["f: prompt is gone", "f: text is newly required"]),
        ({"f": {"prompt": PROMPT | {"position": 1}, "mode": MODE}}, ["f: prompt has changed its position from 0 to 1"]),
        (
            {"f": {"prompt": PROMPT, "mode": MODE | {"default": "b"}}},
            ["f: mode has changed its default from 'a' to 'b'"],
        ),
        ({"f": {"prompt": PROMPT, "mode": MODE | {"choices": ["a"]}}}, ["f: mode has lost 'b' from its choices"]),
    ],
    ids=["additions", "loosening", "removal", "rename", "reordering", "default", "choice"],
)
def test_additions_pass_and_breaking_changes_are_named(current, expected):
    assert surface.breaking_changes({"f": {"prompt": PROMPT, "mode": MODE}}, current) == expected
