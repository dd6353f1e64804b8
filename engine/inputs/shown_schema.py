"""The form in which a JSON Schema is shown to the model."""

import json


def shown_schema(schema_text: str) -> str:
    """Returns the schema on one line, without what only misleads the model."""
    return json.dumps(json.loads(schema_text), ensure_ascii=False)
