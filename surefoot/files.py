"""Reads users' schema, config and workload files as they get saved: with a BOM, in UTF-16, with CRLF."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any, ClassVar

import yaml

from surefoot.errors import OptionError, one_line


class _JsonLikeLoader(yaml.SafeLoader):
    """Reads plain scalars as YAML 1.2 does. By PyYAML's older rules an enum's `no` is false and its `12:30` is 750."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


for _tag, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*)",
    "float": r"[-+]?(\.\d+|(0|[1-9]\d*)(\.\d*)?)([eE][-+]?\d+)?",
    "merge": "<<",
}.items():
    _JsonLikeLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def read_text(path: Path, role: str) -> str:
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
    """TOML or YAML by the file's ending, and otherwise JSON."""
    kind = {".toml": "TOML", ".yaml": "YAML", ".yml": "YAML"}.get(path.suffix.lower(), "JSON")
    text = read_text(path, role)
    try:
        return (
            tomllib.loads(text)
            if kind == "TOML"
            else yaml.load(text, _JsonLikeLoader)
            if kind == "YAML"
            else json.loads(text)
        )
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise OptionError(
            f"the {role} file {str(path)!r} is not valid {kind} ({one_line(error)}); correct it"
        ) from None
