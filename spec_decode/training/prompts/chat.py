"""Prompts whose reply is free text."""

from random import Random

from surefoot.spec_decode.training.prompts import words
from surefoot.spec_decode.training.prompts.fields import random_person

_TEMPLATES = [
    "Explain {topic} in simple terms.",
    "Why does {topic} matter?",
    "Give me {few} facts about {topic}.",
    "Write a short paragraph about {topic} for a student.",
    "In {domain}, what does '{subject}' mean?",
    "What should I see on a {few}-day trip to {city}?",
    "What is {country} known for?",
    "How do I make {dish}?",
    "Give me {few} tips for learning the {instrument}.",
    "Write a {language} function that {task}.",
    "Show me {language} code that {task}, and explain how it works.",
    "Write a short email to {person} to move our meeting to {month} {small}.",
    "Rewrite this more politely: '{name}, send me the {subject} report by {month} {small}.'",
    "Fix the grammar: '{name} and me goes to {city} last {month} and buyed {few} {things}.'",
    "Write a short story about {name}, who finds a secret in {city}.",
    "{name} has {large} {things} and gives away {small}. How many are left?",
    "A box holds {small} {things}. How many are in {few} boxes? Show your steps.",
    "{name} buys {few} {things} at ${small} each and pays with ${large}0. How much change is due?",
    "A train travels at {large} km per hour for {few} hours. How far does it go?",
]


def chat_prompt(rng: Random) -> tuple[str, None]:
    """Returns a short question or task, and no schema."""
    domain = rng.choice(words.DOMAINS)
    message = rng.choice(_TEMPLATES).format(
        topic=rng.choice(words.TOPICS),
        domain=domain.name,
        subject=rng.choice(domain.subjects),
        city=rng.choice(words.CITIES),
        month=rng.choice(words.MONTHS),
        name=rng.choice(words.FIRST_NAMES),
        person=random_person(rng),
        language=rng.choice(["Python", "Python", "JavaScript", "Java", "C++"]),
        task=rng.choice(words.CODING_TASKS),
        things=rng.choice(["apples", "books", "pencils", "marbles", "cookies", "stamps"]),
        few=rng.randint(2, 6),
        small=rng.randint(2, 28),
        large=rng.randint(30, 150),
        country=rng.choice(words.STRINGS["country"]),
        dish=rng.choice(words.STRINGS["dish"]),
        instrument=rng.choice(words.STRINGS["instrument"]),
    )
    return message, None
