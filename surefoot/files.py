"""Reads users' schema, config and workload files, however they were saved: with a BOM, in UTF-16, with CRLF."""

import json
import re
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import yaml

from surefoot.errors import OptionError, one_line

# The types of unquoted scalars in YAML 1.2's core schema, and the merge key. Unlike there, digits with a leading zero
# stay a string: JSON has no such number, and an enum's postcode `01310` must not become 1310.
_YAML_SCALAR_PATTERNS = {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*)|0o[0-7]+|0x[0-9a-fA-F]+",
    "float": r"[-+]?(\.\d+|(0|[1-9]\d*)(\.\d*)?)([eE][-+]?\d+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": "<<",
}


class _Yaml12Loader(yaml.SafeLoader):
    """Types unquoted scalars as YAML 1.2 does. By PyYAML's own 1.1 rules, `no` is false and `12:30` is 750.

    ruamel.yaml is no substitute: it also converts dates and `1_000`, and misreads `{default:, type: string}`.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


for _tag, _pattern in _YAML_SCALAR_PATTERNS.items():
    _Yaml12Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), first=None)

_parse_yaml = partial(yaml.load, Loader=_Yaml12Loader)
_PARSERS: dict[str, tuple[str, Callable[[str], Any]]] = {
    ".toml": ("TOML", tomllib.loads),
    ".yaml": ("YAML", _parse_yaml),
    ".yml": ("YAML", _parse_yaml),
}


def read_text(path: Path, role: str) -> str:
    """Reads a UTF-8, UTF-16 or UTF-32 file. `role` names the file in errors, as in "the config file"."""
    try:
        raw = path.expanduser().read_bytes()
    except OSError as error:
        raise OptionError(f"cannot read the {role} file {str(path)!r} ({error.strerror}); check the path") from None
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise OptionError(
            f"the {role} file {str(path)!r} is not Unicode at byte {error.start}; save it as UTF-8"
        ) from None


def read_document(path: Path, role: str) -> Any:
    """Parses a file as TOML or YAML if its extension says so, and otherwise as JSON."""
    language, parse = _PARSERS.get(path.suffix.lower(), ("JSON", json.loads))
    text = read_text(path, role)
    try:
        return parse(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise OptionError(
            f"the {role} file {str(path)!r} is not valid {language} ({one_line(error)}); correct it"
        ) from None
