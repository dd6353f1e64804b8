"""Makes a flag for every engine and sampling option from the option's own definition, and reads the flags back.

Values stay text here, but for JSON and numbers like 32k. The options' classes convert and check them, as they do for
the library.
"""

import argparse
import json
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, NoReturn, Union, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from surefoot.engine.cli.spellings import CommandLine, read_human_number, resolve_switch
from surefoot.engine.config import EngineConfig
from surefoot.engine.vllm.options import VLLM_OPTIONS, ignore_vllm_options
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
        self.reads_vllm_spellings = False
        self.vllm_names: Collection[str] = ()  # of vLLM's options that it ignores or refuses

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{one_line(message)}; see `{self.prog} --help`")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else list(args)
        # argparse has no public list of a parser's flags. Its usage text has them all, with --help as -h.
        usage = self.format_usage()
        known = {"-h", "--help", *re.findall(r"--[\w-]+", usage)}
        if self.reads_vllm_spellings:
            json_flags = re.findall(r"(--[\w-]+)\s+\S*JSON", usage)
            line = CommandLine(words, known, json_flags, self.vllm_names)
            words = line.words
            self.set_defaults(vllm_options=line.vllm_options)
        parsed, rest = super().parse_known_args(self._with_values_filled_in(words), namespace)
        unknown = [word.partition("=")[0] for word in rest if word.startswith("--")]
        if unknown:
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


def add_model_argument(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Adds MODEL. If it is not `required` and not given, it is absent from the namespace."""
    argument = parser.add_argument(
        "model",
        metavar="MODEL",
        default=argparse.SUPPRESS,
        help="A folder, a GGUF file, or a hub name: org/name or org/name:Q4_K_M. It may also follow --model.",
    )
    argument.required = required


def add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    fields: Mapping[str, FieldInfo],
    defaults: Mapping[str, Any] | None = None,
) -> None:
    """Adds a group with a flag for each pydantic field. A flag that is not given is absent from the namespace."""
    group = parser.add_argument_group(title)
    if isinstance(parser, Parser):
        parser.reads_vllm_spellings = True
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
    if isinstance(parser, Parser):
        parser.vllm_names = VLLM_OPTIONS.keys()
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
    known = {*_SAMPLING_FIELDS, *_ENGINE_FIELDS, *extra_names}
    from_file = _read_config_file(args.config, known) if args.config else {}
    vllm_options = {name: value for name, value in from_file.items() if name not in known}
    ignore_vllm_options(vllm_options | getattr(args, "vllm_options", {}))
    return {**defaults, **select_options(from_file, known), **vars(args)}


def build_options(options: Mapping[str, Any]) -> tuple[EngineConfig, SamplingParams]:
    """Checks the engine and sampling options among `options`, and ignores the rest."""
    engine_options = parse_options(options, _ENGINE_FIELDS)
    sampling_options = parse_options(options, _SAMPLING_FIELDS)
    return EngineConfig(**engine_options), SamplingParams(**sampling_options)


def parse_options(options: Mapping[str, Any], fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    """The options that are among `fields`. Text is read as JSON for a mapping, and may be like 32k for an integer."""
    selected = select_options(options, fields)
    for name, value in selected.items():
        if not isinstance(value, str):
            continue
        if _takes_json(fields[name]) and value not in ("auto", "off"):
            selected[name] = json_flag(name, value)
        elif _accepts(fields[name], int):
            selected[name] = read_human_number(name, value)
    return selected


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
    members = list(get_args(field.annotation)) if is_union else [field.annotation]
    members = [get_args(member)[0] if get_origin(member) is Annotated else member for member in members]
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


def _read_config_file(path: Path, known: Collection[str]) -> dict[str, Any]:
    """The file's options, each of which is `known` or is vLLM's."""
    document = read_document(path, "config")
    if not isinstance(document, dict | None):
        raise OptionError(f"the config file {str(path)!r} is not a mapping; write it as option names with values")
    options = {}
    for key, value in (document or {}).items():
        written = str(key).replace("-", "_")
        name, is_negated = resolve_switch(written, {*known, *VLLM_OPTIONS}) or (None, False)
        if name is None:
            raise OptionError(f"unknown option {written!r} in {str(path)!r}; {suggest(written, known)}")
        if is_negated and not isinstance(value, bool):
            raise OptionError(f"{written} in {str(path)!r} cannot be {value!r}; give true or false")
        options[name] = not value if is_negated else value
    return options
