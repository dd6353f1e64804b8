"""`StructuredOutputsParams`, vLLM's way to write the `structured_outputs` option."""

from typing import Any

from surefoot.errors import OptionError
from surefoot.structured.constraint import Constraint


class StructuredOutputsParams(dict[str, Any]):
    """A constraint under vLLM's names, with any options of docs/structured-output.md. It is checked at once.

    It is the `structured_outputs` dict, and holds only what was given. So an option that is left out keeps Surefoot's
    default, which for `disable_additional_properties` is not vLLM's.
    """

    __slots__ = ()  # so that assigning to an attribute raises, and is not silently without effect

    def __init__(
        self,
        json: Any = None,
        regex: str | None = None,
        choice: list[str] | None = None,
        grammar: str | None = None,
        json_object: bool | None = None,
        *,
        structural_tag: Any = None,
        disable_any_whitespace: bool = False,
        disable_additional_properties: bool | None = None,
        whitespace_pattern: str | None = None,
        disable_fallback: bool = False,
        **options: Any,
    ) -> None:
        if whitespace_pattern is not None:
            raise OptionError("vLLM's whitespace_pattern is not supported; give max_whitespace, or 0 for compact JSON")
        if disable_fallback:
            raise OptionError("vLLM's disable_fallback is not supported; give backend to use only that one")
        has_json = regex is None and choice is None  # vLLM takes the options for JSON beside any constraint
        has_json = has_json and (grammar is None or "%json" in str(grammar))
        if disable_any_whitespace and has_json:
            if options.get("max_whitespace"):
                raise OptionError("disable_any_whitespace and max_whitespace disagree; give one")
            options["max_whitespace"] = 0
        given = {
            "json": json,
            "regex": regex,
            "choice": choice,
            "grammar": grammar,
            "json_object": json_object or None,
            "structural_tag": structural_tag,
            "disable_additional_properties": disable_additional_properties if has_json else None,
            **options,
        }
        super().__init__({name: value for name, value in given.items() if value is not None})
        Constraint(**self)

    def __getattr__(self, name: str) -> Any:
        """Reads a constraint or an option as an attribute. One that was not given has its default."""
        for key, field in Constraint.model_fields.items():
            if name == (field.alias or key):
                return self.get(name, field.default)
        raise AttributeError(f"StructuredOutputsParams has no attribute {name!r}")
