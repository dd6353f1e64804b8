"""`Quote`, the Python type of a string that is copied from the source."""

from typing import Annotated, Any

QUOTE_KEYWORD = "x-quote"


class _QuoteMarker:
    """Adds `x-quote` to the schema that pydantic makes for a string, beside any pattern and lengths."""

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> dict[str, Any]:
        return {**handler(core_schema), QUOTE_KEYWORD: True}

    def __repr__(self) -> str:
        return QUOTE_KEYWORD


Quote = Annotated[str, _QuoteMarker()]
"""A non-empty, exact span of the source text, which starts and ends at word boundaries."""

# So that `Annotated[str, Quote]` marks a quote too, as pydantic ignores metadata that lacks this hook.
setattr(Quote, "__get_pydantic_json_schema__", _QuoteMarker().__get_pydantic_json_schema__)  # noqa: B010
