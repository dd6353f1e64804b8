"""The built-in prompts for training an EAGLE head."""

import hashlib
import json
from itertools import islice

from jsonschema import Draft202012Validator

from surefoot import compile_grammar
from surefoot.spec_decode.training.prompts import generated_prompts

PROMPTS = list(islice(generated_prompts(0), 2500))
SCHEMAS = [schema for _, schema in PROMPTS if schema is not None]


def test_the_seed_decides_the_prompts():
    assert list(islice(generated_prompts(0), 50)) == PROMPTS[:50]
    assert list(islice(generated_prompts(1), 50)) != PROMPTS[:50]


def test_a_seed_gives_the_prompts_that_stored_runs_were_made_from():
    """A resumed run finds a prompt's recorded example by its number alone."""
    digest = hashlib.sha256(json.dumps(PROMPTS).encode()).hexdigest()
    assert digest == "7459e3451e2a050f5001d2668a65023becb5e8ea8543647fd8d300686390a687"


def test_schemas_are_valid():
    for schema in SCHEMAS[:100]:
        Draft202012Validator.check_schema(schema)
    assert all(set(schema["required"]) <= set(schema["properties"]) for schema in SCHEMAS)


def test_schemas_compile():
    for schema in SCHEMAS[:5]:
        compile_grammar({"json": schema})


def test_prompts_and_keys_vary():
    assert 0.78 < len(SCHEMAS) / len(PROMPTS) < 0.86
    assert len({message for message, _ in PROMPTS}) > 2300
    assert len({key for schema in SCHEMAS for key in schema["properties"]}) > 1500
