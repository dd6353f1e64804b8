"""Prompts that ask for the arguments of a function call."""

import json
from random import Random
from typing import Any

from surefoot.spec_decode.training.prompts import words
from surefoot.spec_decode.training.prompts.fields import (
    Field,
    camel_case,
    join_with_and,
    object_schema,
    random_fields,
    snake_case,
)

_TEMPLATES = [
    "Function: {name}\nDescription: {description}\nParameters: {schema}\n\nRequest: {request}\n\n"
    "Reply with the arguments as JSON.",
    "You can call {name}: {description}\nIts arguments follow this JSON Schema: {schema}\n\n{request}\n"
    "Give the arguments as a JSON object.",
    "{request}\n\nAnswer with the JSON arguments for `{name}`. {description}\nSchema: {schema}",
    "Tool {name}. {description}\n{schema}\nUser: {request}\nWrite the arguments in JSON.",
    "Write the JSON arguments for a call to {name}.\n{description}\nArgument schema:\n{schema}\n\nQuestion: {request}",
    "Call the function {name} ({description}) with JSON that matches {schema}\n\n{request}",
]
_REQUESTS = [
    "{Verb} the {goal} with {values}.",
    "Can you {verb} the {goal} for {values}?",
    "I need the {goal}, given {values}.",
    "What is the {goal} with {values}?",
    "Please {verb} the {goal} using {values}.",
    "Given {values}, {verb} the {goal}.",
]


def _mention(rng: Random, field: Field) -> str:
    """A phrase in which a request gives the field's value, such as "a radius of 5 cm"."""
    label = field.label
    value = field.stated_value
    if field.schema["type"] == "boolean":
        return f"{label} set to {value}"
    if field.description.startswith("Number of "):
        limit = "at most " if label.startswith("max ") else ""
        things = field.description.removeprefix("Number of ").rstrip(".")
        return f"{limit}{value} {things}"
    if field.schema["type"] in ("integer", "number"):
        article = "an" if label[0] in "aeio" else "a"
        return rng.choice([f"{article} {label} of {value}", f"{label} {value}"])
    if field.schema["type"] == "string":
        return rng.choice([f"the {label} {value}", f"{value} as the {label}", value])
    return f"the {label} {value}"


def _purpose(rng: Random, domain: words.Domain, subject: str, fields: list[Field]) -> tuple[str, str]:
    """What the function does, as a verb and its object. It never calculates one of its own arguments."""
    measure = rng.choice(domain.measures).partition(":")[0]
    if rng.random() < 0.5 and not any(measure in field.label for field in fields):
        return rng.choice(words.CALCULATING_VERBS), f"{subject} {measure}"
    return rng.choice(words.MANAGING_VERBS), f"{subject} {rng.choice(words.RESULTS)}"


def call_prompt(rng: Random) -> tuple[str, dict[str, Any]]:
    """Returns a message that describes a function and asks for a call to it, and the schema of the arguments."""
    domain = rng.choice(words.DOMAINS)
    subject = rng.choice(domain.subjects)
    [count] = rng.choices([1, 2, 3, 4, 5], weights=[10, 37, 38, 12, 3])
    fields = random_fields(rng, domain, subject, count)
    required = fields[: max(1, count - rng.choice([0, 0, 1, 1, 2]))]
    stated = required + [field for field in fields[len(required) :] if rng.random() < 0.5]
    if rng.random() < 0.3:
        rng.shuffle(stated)
    to_key = snake_case if rng.random() < 0.9 else camel_case
    schema = object_schema(rng, fields, required, to_key, described=rng.random() < 0.75)

    verb, goal = _purpose(rng, domain, subject, fields)
    name = rng.choice([f"{verb} {goal}", f"{domain.name}.{verb} {goal}", f"{goal}.{verb}"])
    values = join_with_and([_mention(rng, field) for field in stated])
    message = rng.choice(_TEMPLATES).format(
        name=snake_case(name),
        description=f"{verb.capitalize()} the {goal}.",
        schema=json.dumps(schema),
        request=rng.choice(_REQUESTS).format(Verb=verb.capitalize(), verb=verb, goal=goal, values=values),
    )
    return message, schema
