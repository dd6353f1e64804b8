"""Notes that tell a user where their schema is not enforced exactly as written."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class SchemaNote:
    """How one keyword of a schema was treated, and why. `pointer` is the JSON pointer of its place in the schema.

    `kind` is one of:
    - `narrowed`: some valid values cannot be generated.
    - `dropped`: the keyword is not enforced, because `strict` is false.
    - `annotation`: the keyword looks like a rule, but JSON Schema gives it no force.
    - `openapi`: the keyword is OpenAPI's, and is enforced as there. A JSON Schema validator may disagree.
    """

    kind: Literal["narrowed", "dropped", "annotation", "openapi"]
    keyword: str
    pointer: str
    reason: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.keyword!r} at {self.pointer}: {self.reason}"
