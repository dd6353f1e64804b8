"""Makes a flag for every engine and sampling option from the option's own definition, and reads the flags back.

Values stay text here, but for JSON. The options' classes convert and check them, as they do for the library.
"""

import argparse
import json
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Any, NoReturn, Union, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from surefoot.engine.config import EngineConfig
from surefoot.errors import OptionError, one_line
from surefoot.files import read_document
from surefoot.options import suggest
from surefoot.sampling.params import SamplingParams

# Logits processors are Python functions, which a command line cannot give.
_SAMPLING_FIELDS = {name: field for name, field in SamplingParams.model_fields.items() if name != "logits_processors"}
# An option of both classes gets one flag, which sets the sampling option.
_ENGINE_FIELDS = {name: field for name, field in EngineConfig.model_fields.items() if name not in _SAMPLING_FIELDS}


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one-line `OptionError`s, with a suggestion for a misspelt flag."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self.flags_with_optional_value: set[str] = set()

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{one_line(message)}; see `{self.prog} --help`")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = self._with_values_filled_in(sys.argv[1:] if args is None else list(args))
        parsed, rest = super().parse_known_args(words, namespace)
        unknown = [word.partition("=")[0] for word in rest if word.startswith("--")]
        if unknown:
            # argparse has no public list of a parser's flags. Its usage text has them all, with --help as -h.
            known = {"-h", "--help", *re.findall(r"--[\w-]+", self.format_usage())}
            raise OptionError(f"unknown option {unknown[0]!r}; {suggest(unknown[0], known)}")
        return parsed, rest

    def _with_values_filled_in(self, words: Sequence[str]) -> list[str]:
        """Gives each bare flag the value true. argparse's own optional value would swallow a MODEL after the flag."""
        filled = list(words)
        for index, (word, next_word) in enumerate(pairwise([*words, ""])):
            if word == "--":
                break
            if word in self.flags_with_optional_value and not _is_boolean(next_word):
                filled[index] = f"{word}=true"
        return filled


def _is_boolean(word: str) -> bool:
    try:
        TypeAdapter(bool).validate_python(word)
    except ValidationError:
        return False
    return True


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="A folder, a GGUF file, or a hub name: org/name or org/name:Q4_K_M.",
    )


def add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    fields: Mapping[str, FieldInfo],
    defaults: Mapping[str, Any] | None = None,
) -> None:
    """Adds a group with a flag for each pydantic field. A flag that is not given is absent from the namespace."""
    group = parser.add_argument_group(title)
    for name, field in fields.items():
        help_text = _help_text(name, field, defaults or {}).replace("%", "%%")
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, default=argparse.SUPPRESS, help=help_text, **_value_form(field))
        if field.annotation == bool | None:
            negation = "--no-" + flag.removeprefix("--")
            help_text = f"The same as {flag} false."
            group.add_argument(negation, dest=name, action="store_false", default=argparse.SUPPRESS, help=help_text)
            if isinstance(parser, Parser):
                parser.flags_with_optional_value.add(flag)


def add_option_flags(
    parser: argparse.ArgumentParser, defaults: Mapping[str, Any] | None = None, without: Collection[str] = ()
) -> None:
    """Adds --config, and a flag for each sampling and engine option that is not in `without`.

    `defaults` are the command's own, and only change the help. Give them to `read_options` too.
    """
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="Options from TOML, YAML or JSON. Flags override it."
    )
    for title, fields in (("sampling options", _SAMPLING_FIELDS), ("engine options", _ENGINE_FIELDS)):
        add_flags(parser, title, {name: field for name, field in fields.items() if name not in without}, defaults)


def read_options(
    args: argparse.Namespace, defaults: Mapping[str, Any] | None = None
) -> tuple[EngineConfig, SamplingParams]:
    """Reads back what `add_option_flags` added."""
    return build_options(merge_options(args, defaults or {}))


def merge_options(
    args: argparse.Namespace, defaults: Mapping[str, Any], extra_names: Collection[str] = ()
) -> dict[str, Any]:
    """Flags over the config file over `defaults`. `extra_names` are further options that the file may hold."""
    from_file = _read_config_file(args.config, extra_names) if args.config else {}
    return {**defaults, **from_file, **vars(args)}


def build_options(options: Mapping[str, Any]) -> tuple[EngineConfig, SamplingParams]:
    """Checks the engine and sampling options among `options`, and ignores the rest."""
    engine_options = _with_json_parsed(options, _ENGINE_FIELDS)
    sampling_options = _with_json_parsed(options, _SAMPLING_FIELDS)
    return EngineConfig(**engine_options), SamplingParams(**sampling_options)


def select_options(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def json_flag(name: str, text: str) -> Any:
    """Parses the value of the option `name`."""
    try:
        return json.loads(text)
    except ValueError as error:
        forms = "auto, off or a JSON object" if name == "speculative_config" else "a JSON object"
        raise OptionError(f"{name} is not JSON ({one_line(error)}); give {forms}") from None


def _value_form(field: FieldInfo) -> dict[str, Any]:
    """The arguments of `add_argument` that say how the field's value is written."""
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if field.annotation == bool | None:
        return {"metavar": "[BOOL]"}
    if _accepts(field, list):
        return {"action": "extend", "nargs": "+", "metavar": "VALUE"}
    return {"metavar": "JSON" if _takes_json(field) else "VALUE"}


def _takes_json(field: FieldInfo) -> bool:
    return _accepts(field, dict) or _accepts(field, BaseModel)


def _accepts(field: FieldInfo, base: type) -> bool:
    """Whether the field's type, or a member of its union, is `base` or a subclass, with any type arguments."""
    is_union = get_origin(field.annotation) in (Union, UnionType)
    members = get_args(field.annotation) if is_union else [field.annotation]
    origins = [get_origin(member) or member for member in members]
    return any(isinstance(origin, type) and issubclass(origin, base) for origin in origins)


def _help_text(name: str, field: FieldInfo, defaults: Mapping[str, Any]) -> str:
    description = str(field.description)
    if name in defaults:
        without_default, _, _ = description.partition(" The default ")
        return f"{without_default} Default: {defaults[name]}."
    if field.default_factory is not None or field.default is None:
        return description
    return f"{description} Default: {field.default}."


def _with_json_parsed(options: Mapping[str, Any], fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    """The options that are among `fields`, with JSON text parsed where a field takes a mapping."""
    selected = select_options(options, fields)
    for name, value in selected.items():
        if _takes_json(fields[name]) and isinstance(value, str) and value not in ("auto", "off"):
            selected[name] = json_flag(name, value)
    return selected


def _read_config_file(path: Path, extra_names: Collection[str]) -> dict[str, Any]:
    document = read_document(path, "config")
    if not isinstance(document, dict | None):
        raise OptionError(f"the config file {str(path)!r} is not a mapping; write it as option names with values")
    options = {str(key).replace("-", "_"): value for key, value in (document or {}).items()}
    known = {*_SAMPLING_FIELDS, *_ENGINE_FIELDS, *extra_names}
    unknown = sorted(options.keys() - known)
    if unknown:
        raise OptionError(f"unknown option {unknown[0]!r} in {str(path)!r}; {suggest(unknown[0], known)}")
    return options
