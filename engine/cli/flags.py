"""A flag for every engine and sampling option, made from the options' own definitions."""

import argparse
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from surefoot.engine.config import EngineConfig
from surefoot.errors import OptionError, one_line
from surefoot.files import read_document
from surefoot.options import suggest
from surefoot.sampling.params import SamplingParams

_SAMPLING = {name: field for name, field in SamplingParams.model_fields.items() if name != "logits_processors"}
_ENGINE = {name: field for name, field in EngineConfig.model_fields.items() if name not in _SAMPLING}
_MAPPINGS = ("speculative_config", "structured_outputs", "logit_bias")
_LISTS = ("stop", "stop_token_ids", "bad_words", "allowed_token_ids")


class Parser(argparse.ArgumentParser):
    """Complains in one line, as the rest of Surefoot does."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{one_line(message)}; see `{self.prog} --help`")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, rest = super().parse_known_args(args, namespace)
        for flag in (word.partition("=")[0] for word in rest if word.startswith("--")):
            raise OptionError(f"unknown option {flag!r}; {suggest(flag, self._option_string_actions)}")
        return parsed, rest


def _settings(name: str, field: FieldInfo, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Values stay text here; the options' own classes convert and check them."""
    default = "" if field.default_factory or field.default is None else f" Default: {field.default}."
    about = f"{field.description}{default}"
    if name in defaults:
        about = f"{str(field.description).partition(' The default ')[0]} Default: {defaults[name]}."
    settings = {"default": argparse.SUPPRESS, "help": about.replace("%", "%%")}
    if field.annotation is bool:
        return {**settings, "action": argparse.BooleanOptionalAction}
    if name in _LISTS:
        return {**settings, "action": "extend", "nargs": "+", "metavar": "VALUE"}
    return {**settings, "metavar": "JSON" if name in _MAPPINGS else "VALUE"}


def add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    fields: Mapping[str, FieldInfo],
    defaults: Mapping[str, Any] | None = None,
) -> None:
    group = parser.add_argument_group(title)
    for name, field in fields.items():
        group.add_argument("--" + name.replace("_", "-"), **_settings(name, field, defaults or {}))


def add_option_flags(
    parser: argparse.ArgumentParser, defaults: Mapping[str, Any] | None = None, without: Collection[str] = ()
) -> None:
    """A command with `defaults` of its own gives them to `read_options` too. It defines the flags `without` itself."""
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="Options from TOML, YAML or JSON. Flags override it."
    )
    for title, fields in (("sampling options", _SAMPLING), ("engine options", _ENGINE)):
        add_flags(parser, title, {name: field for name, field in fields.items() if name not in without}, defaults)


def _from_file(path: Path, own: Collection[str]) -> dict[str, Any]:
    document = read_document(path, "config")
    if not isinstance(document, dict | None):
        raise OptionError(f"the config file {str(path)!r} is not a mapping; write it as option names with values")
    options = {str(key).replace("-", "_"): value for key, value in (document or {}).items()}
    for name in sorted(options.keys() - (known := {*_SAMPLING, *_ENGINE, *own})):
        raise OptionError(f"unknown option {name!r} in {str(path)!r}; {suggest(name, known)}")
    return options


def json_flag(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        forms = "auto, off or a JSON object" if name == "speculative_config" else "a JSON object"
        raise OptionError(f"{name} is not JSON ({one_line(error)}); give {forms}") from None


def read_options(
    args: argparse.Namespace, defaults: Mapping[str, Any] | None = None
) -> tuple[EngineConfig, SamplingParams]:
    return split_options(given_options(args, defaults or {}))


def given_options(args: argparse.Namespace, defaults: Mapping[str, Any], own: Collection[str] = ()) -> dict[str, Any]:
    """`own` are a command's further options that the config file may hold."""
    return {**defaults, **(_from_file(args.config, own) if args.config else {}), **vars(args)}


def split_options(options: dict[str, Any]) -> tuple[EngineConfig, SamplingParams]:
    for name in _MAPPINGS:
        if isinstance(value := options.get(name), str) and value not in ("auto", "off"):
            options[name] = json_flag(name, value)
    engine, sampling = ({name: options[name] for name in fields if name in options} for fields in (_ENGINE, _SAMPLING))
    return EngineConfig(**engine), SamplingParams(**sampling)
