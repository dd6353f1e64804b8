"""Prompts that ask for the facts of a short text as JSON."""

import json
from random import Random
from typing import Any

from surefoot.spec_decode.training.prompts import words
from surefoot.spec_decode.training.prompts.fields import Field, camel_case, object_schema, random_fields, snake_case

_OPENINGS = ["Here are my notes on the {}.", "We have a new {} on file.", "This is about the {}.", "Record the {}."]
_FACTS = ["The {} is {}.", "Its {} is {}.", "The {} was given as {}.", "For the {}, we have {}."]
_TEMPLATES = [
    "{facts}\n\nExtract these facts as JSON.",
    "Turn this into a JSON object:\n{facts}",
    "{facts} Please give me that in JSON format.",
    "Read the text and return its data as JSON.\n\nText: {facts}",
]


def _fact(rng: Random, field: Field) -> str:
    if field.schema["type"] == "boolean":
        return f"{field.label.capitalize()}: {field.stated_value}."
    return rng.choice(_FACTS).format(field.label, field.stated_value)


def extraction_prompt(rng: Random) -> tuple[str, dict[str, Any]]:
    """Returns a message that states some facts and asks for them as JSON, and the schema of the reply."""
    domain = rng.choice(words.DOMAINS)
    subject = rng.choice(domain.subjects)
    fields = random_fields(rng, domain, subject, rng.randint(3, 6))
    required = fields if rng.random() < 0.8 else fields[:-1]
    schema = object_schema(rng, fields, required, rng.choice([snake_case, camel_case]), described=False)
    facts = " ".join([rng.choice(_OPENINGS).format(subject), *(_fact(rng, field) for field in fields)])
    message = rng.choice(_TEMPLATES).format(facts=facts)
    if rng.random() < 0.4:
        message += f"\n{rng.choice(['Schema:', 'Follow this JSON Schema:'])} {json.dumps(schema)}"
    return message, schema
