"""Converts the forms in which users give a schema (a dict, JSON text, a file, a Python type) to JSON text."""

import functools
import json
import operator
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typing_extensions
from pydantic import PydanticUserError, TypeAdapter

from surefoot.errors import GrammarError, OptionError, one_line
from surefoot.files import read_document
from surefoot.structured.json_schema.python_types.generator import ValidatingSchemas

MAX_BYTES = 8 << 20
MAX_DEPTH = 128
# The keys under which a `response_format` or a tool's definition holds its schema, and the keys that may be beside one.
_WRAPPER_KEYS = ("response_format", "json_schema", "schema", "function", "parameters", "input_schema", "inputSchema")
_WRAPPER_METADATA = {"name", "description", "strict", "type"}


def too_deep_error() -> GrammarError:
    return GrammarError(f"the schema nests more than {MAX_DEPTH} levels deep; flatten it with '$defs'")


def schema_text(source: Any) -> str:
    """The JSON text of a schema in any form that users give. Raises `GrammarError` if it has none."""
    try:
        schema = _unwrap(_load(source))
        if not isinstance(schema, Mapping | bool):
            what = "empty" if schema is None else f"a {type(schema).__name__}"
            raise GrammarError(f"the schema is {what}; give a JSON object")
        return json.dumps(schema, allow_nan=False, default=_mapping_to_dict)
    except GrammarError:
        raise
    except OptionError as error:
        raise GrammarError(*error.args) from None
    except (PydanticUserError, NameError) as error:
        raise GrammarError(f"pydantic cannot make a schema of that type ({one_line(error)}); change it") from None
    except RecursionError:
        raise too_deep_error() from None
    except (json.JSONDecodeError, UnicodeError, TypeError) as error:
        raise GrammarError(
            f"the schema is not JSON ({one_line(error)}); give a dict, JSON text, a Path, a pydantic model, "
            "a dataclass or a TypedDict"
        ) from None
    except ValueError as error:
        raise GrammarError(f"the schema cannot be read ({one_line(error)}); correct it") from None


def is_type(source: Any) -> bool:
    """Whether the schema is given as a Python type, for pydantic to convert."""
    is_alias = type(source).__name__ == "TypeAliasType"  # typing's or typing_extensions'
    return is_alias or isinstance(source, type | typing.NewType | TypeAdapter) or typing.get_origin(source) is not None


def type_adapter(annotation: Any) -> TypeAdapter[Any]:
    return annotation if isinstance(annotation, TypeAdapter) else TypeAdapter(_convert_typed_dicts(annotation, {}))


def _load(source: Any) -> Any:
    if isinstance(source, Path):
        return read_document(source, "schema")
    if isinstance(source, str):
        return json.loads(source.removeprefix("\ufeff"))
    if isinstance(source, bytes):
        return json.loads(source)
    if is_type(source):
        return type_adapter(source).json_schema(schema_generator=ValidatingSchemas)
    return source


def _unwrap(source: Any) -> Any:
    """The schema inside a `response_format` or a tool's definition. Read as a schema, the wrapper allows anything."""
    if not isinstance(source, Mapping):
        return source
    if source == {"type": "json_object"}:
        return {"type": "object"}
    if source.get("type") in (None, "json_schema", "function"):
        for key in _WRAPPER_KEYS:
            if key in source and (key == "response_format" or source.keys() - {key} <= _WRAPPER_METADATA):
                return _unwrap(source[key])
    return source


def _mapping_to_dict(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _convert_typed_dicts(annotation: Any, converted: dict[Any, Any]) -> Any:
    """Replaces each `typing.TypedDict` with typing_extensions' kind, which pydantic needs before Python 3.12.

    `converted` holds those that have been replaced so far.
    """
    if typing.is_typeddict(annotation):
        if annotation not in converted:
            converted[annotation] = annotation  # a recursive reference stays, for pydantic to accept or refuse
            fields = {}
            for key, hint in typing.get_type_hints(annotation, include_extras=True).items():
                qualifier = typing.Required if key in annotation.__required_keys__ else typing.NotRequired
                fields[key] = qualifier[_convert_typed_dicts(hint, converted)]
            converted[annotation] = typing.cast(Any, typing_extensions.TypedDict)(annotation.__name__, fields)
            converted[annotation].__doc__ = annotation.__doc__
        return converted[annotation]

    origin = typing.get_origin(annotation)
    arguments = tuple(_convert_typed_dicts(argument, converted) for argument in typing.get_args(annotation))
    if origin in (typing.Required, typing.NotRequired):
        return arguments[0]
    if arguments == typing.get_args(annotation):
        return annotation
    return functools.reduce(operator.or_, arguments) if origin is types.UnionType else origin[arguments]
