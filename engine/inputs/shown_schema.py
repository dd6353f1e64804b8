"""The form in which a JSON Schema is shown to the model."""

import json

from surefoot.structured.json_schema.loose_syntax import Steps, walk
from surefoot.structured.quotes.annotation import QUOTE_KEYWORD
from surefoot.structured.regex.numbers import PLACES_KEYWORD


def shown_schema(schema_text: str) -> str:
    """Returns the schema on one line, without the titles that only repeat a name, and without our own keywords.

    pydantic gives every field and class such a title, and small models copy them into their answers.
    """
    root = json.loads(schema_text)
    if isinstance(root, dict) and _repeats_a_name(root.get("title"), ()):
        # pydantic sorts its keywords, which puts these last. With no titles, the smallest models need them first.
        root = {**{keyword: root[keyword] for keyword in ("type", "required") if keyword in root}, **root}
    for steps, schema in list(walk(root)):
        schema.pop(QUOTE_KEYWORD, None)
        schema.pop(PLACES_KEYWORD, None)
        if _repeats_a_name(schema.get("title"), steps):
            del schema["title"]
    return json.dumps(root, ensure_ascii=False)


def _repeats_a_name(title: object, steps: Steps) -> bool:
    """Whether the title is the subschema's own key in other letters or, at the root, the name of a class."""
    if not isinstance(title, str):
        return False
    return _letters(title) == _letters(str(steps[-1])) if steps else title.isidentifier()


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name)).casefold()
