"""Random properties of an object, each with its schema and a value for the prompt to state."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from surefoot.spec_decode.training.prompts import words
from surefoot.spec_decode.training.prompts.words import Domain

_ROLES = ("artist", "author", "director", "player", "owner")
_PEOPLE = ("person", *_ROLES)
_PLACES = ("city", "location", "destination", "origin")
# Kinds of string that a key may also call "KIND name".
_NAMED_KINDS = (*_ROLES, "city", "company", "team", "game", "product", "table", "event", "species", "dish")
_LABELS_BY_KIND = {
    "person": ["name", "full name", "contact name", "first contact", "client name"],
    "date": ["date", "start date", "end date", "due date", "created at"],
    "year": ["year", "start year", "end year"],
    "time": ["time", "start time", "end time"],
}


@dataclass(frozen=True)
class Field:
    """One property of an object."""

    label: str  # the key, as words with spaces
    schema: dict[str, Any]
    stated_value: str  # as the prompt gives it, with any unit
    description: str


def random_person(rng: Random) -> str:
    return f"{rng.choice(words.FIRST_NAMES)} {rng.choice(words.LAST_NAMES)}"


def join_with_and(parts: list[str]) -> str:
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"


def snake_case(label: str) -> str:
    return label.replace(" ", "_")


def camel_case(label: str) -> str:
    first, *rest = label.split()
    return first + "".join(word.capitalize() for word in rest)


def _random_string(rng: Random, kind: str) -> str:
    if kind in words.STRINGS:
        return rng.choice(words.STRINGS[kind])
    if kind in _PEOPLE:
        return random_person(rng)
    if kind in _PLACES:
        return rng.choice(words.CITIES)
    year = rng.randint(2015, 2027)
    month = rng.randint(1, 12)
    day = rng.randint(1, 28)
    first_name = rng.choice(words.FIRST_NAMES).lower()
    return {
        "date": rng.choice([f"{year}-{month:02}-{day:02}", f"{words.MONTHS[month - 1]} {day}, {year}"]),
        "time": rng.choice([f"{rng.randint(0, 23):02}:{rng.choice(['00', '15', '30'])}", f"{month} PM"]),
        "title": f"The {rng.choice(words.ADJECTIVES)} {rng.choice(words.NOUNS)}",
        "address": f"{rng.randint(1, 999)} {rng.choice(words.NOUNS)} {rng.choice(['Street', 'Avenue', 'Lane'])}",
        "email": f"{first_name}.{rng.choice(words.LAST_NAMES).lower()}@example.com",
        "username": f"{first_name}{rng.randint(1, 99)}",
    }[kind]


def _whole_number(rng: Random) -> int:
    return rng.choice(
        [rng.randint(2, 12), rng.randint(2, 99), 5 * rng.randint(1, 40), rng.randint(1, 9) * 10 ** rng.randint(1, 4)]
    )


def _measure_field(rng: Random, domain: Domain, subject: str) -> Field:
    label, _, unit = rng.choice(domain.measures).partition(":")
    if " " not in label and rng.random() < 0.3:
        prefix = rng.choice([subject, rng.choice(words.MEASURE_PREFIXES)])
        label = label if prefix == label else f"{prefix} {label}"
    is_whole = rng.random() < 0.6
    value = _whole_number(rng) if is_whole else round(rng.uniform(0.1, rng.choice([1, 10, 100])), rng.randint(1, 2))
    if unit == "percent" and value > 100:
        value = rng.randint(1, 99)
    json_type = "integer" if is_whole and rng.random() < 0.6 else "number"
    description = f"The {label} in {unit}." if unit else f"The {label} of the {subject}."
    return Field(label, {"type": json_type}, f"{value} {unit}".strip(), description)


def _count_field(rng: Random, domain: Domain, subject: str) -> Field:
    things = rng.choice(domain.counts)
    label = rng.choice(["{}", "{}", "num {}", "number of {}", "max {}", "total {}"]).format(things)
    return Field(label, {"type": "integer"}, str(rng.randint(1, rng.choice([5, 12, 60]))), f"Number of {things}.")


def _string_field(rng: Random, domain: Domain, subject: str) -> Field:
    kind = rng.choice(domain.string_kinds)
    labels = [kind, f"{kind} name"] if kind in _NAMED_KINDS else _LABELS_BY_KIND.get(kind, [kind])
    label = rng.choice(labels)
    if " " not in label and label != subject and rng.random() < 0.2:
        label = f"{subject} {label}"
    description = rng.choice([f"The {label}.", f"The {label} to use.", f"{label.capitalize()} for the {subject}."])
    if kind == "year":
        return Field(label, {"type": "integer"}, str(rng.randint(rng.choice([1500, 1990]), 2025)), description)
    if kind in words.STRINGS and rng.random() < 0.3:
        options = rng.sample(words.STRINGS[kind], min(len(words.STRINGS[kind]), rng.randint(2, 4)))
        return Field(label, {"type": "string", "enum": options}, rng.choice(options), description)
    value = _random_string(rng, kind)
    return Field(label, {"type": "string"}, f"'{value}'" if rng.random() < 0.15 else value, description)


def _identifier_field(rng: Random, domain: Domain, subject: str) -> Field:
    label = f"{subject} {rng.choice(['id', 'id', 'number', 'code'])}"
    prefix = rng.choice(["", "", subject[0].upper(), f"{subject[:3].upper()}-"])
    schema = {"type": "string" if prefix else "integer"}
    return Field(label, schema, f"{prefix}{rng.randint(10, 10 ** rng.randint(3, 6))}", f"Identifies the {subject}.")


def _flag_field(rng: Random, domain: Domain, subject: str) -> Field:
    if rng.random() < 0.5:
        label = f"{rng.choice(words.FLAG_VERBS)} {rng.choice(words.FLAG_OBJECTS)}"
        description = f"Whether to {label.replace('with ', 'add ')}."
    else:
        state = rng.choice(words.STATES)
        label = rng.choice([state, f"is {state}"])
        description = f"Whether it is {state}."
    return Field(label, {"type": "boolean"}, rng.choice(["true", "yes", "false", "no"]), description)


def _array_field(rng: Random, domain: Domain, subject: str) -> Field:
    length = rng.randint(2, 4)
    if rng.random() < 0.4:
        item_type = "number"
        noun = rng.choice(domain.measures).partition(":")[0]
        label = f"{noun} values"
        values = [str(_whole_number(rng)) for _ in range(length)]
    else:
        item_type = "string"
        noun = rng.choice([kind for kind in domain.string_kinds if kind != "year"])
        label = f"{noun} list" if noun.endswith(("s", "y", "h")) else f"{noun}s"
        values = list(dict.fromkeys(_random_string(rng, noun) for _ in range(length)))
    schema = {"type": "array", "items": {"type": item_type}}
    return Field(label, schema, join_with_and(values), f"Each {noun} to include.")


def _nested_field(rng: Random, domain: Domain, subject: str) -> Field:
    fields = [_string_field(rng, domain, subject), _measure_field(rng, domain, subject)]
    members = {field.label: field for field in fields}
    properties = {snake_case(label): field.schema for label, field in members.items()}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    stated = ", ".join(f"{label} {field.stated_value}" for label, field in members.items())
    label = rng.choice(["options", "filters", "settings", "details", "criteria", "parameters"])
    return Field(label, schema, f"({stated})", f"The {subject} {label}.")


def random_fields(rng: Random, domain: Domain, subject: str, count: int) -> list[Field]:
    """Returns `count` fields with distinct labels."""
    makers = [_measure_field, _string_field, _count_field, _flag_field, _identifier_field, _array_field, _nested_field]
    fields: dict[str, Field] = {}
    while len(fields) < count:
        [make_field] = rng.choices(makers, weights=[28, 43, 12, 7, 4, 5, 1])
        field = make_field(rng, domain, subject)
        fields.setdefault(field.label, field)
    return list(fields.values())


def object_schema(
    rng: Random, fields: list[Field], required: list[Field], to_key: Callable[[str], str], *, described: bool
) -> dict[str, Any]:
    """Returns the schema of an object with these fields. The order of its keywords varies, as in real schemas."""
    properties = {
        to_key(field.label): {**field.schema, "description": field.description} if described else field.schema
        for field in fields
    }
    entries: list[tuple[str, Any]] = [("type", "object"), ("properties", properties)]
    entries.insert(rng.choice([0, 1, 2, 2]), ("required", [to_key(field.label) for field in required]))
    if rng.random() < 0.85:
        entries.insert(rng.choice([0, 3, 3]), ("additionalProperties", False))
    return dict(entries)
