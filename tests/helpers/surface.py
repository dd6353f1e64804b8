"""Reads Surefoot's public surface as data, and compares two readings.

A reading maps section -> owner -> member -> traits, as in "commands" -> "surefoot serve" -> "--port" -> {"default": …}.
Run as a script, this module prints a reading; tests/e2e/test_released_surface.py says when to do so. It imports nothing
from tests/, so that it can read the checkout of any release.
"""

import argparse
import contextlib
import dataclasses
import inspect
import json
import re
import runpy
import sys
import typing
import urllib.request
import warnings
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import torch
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import surefoot
from surefoot.engine.config import EngineConfig
from surefoot.engine.server.config import ServerConfig
from surefoot.spec_decode.config import SpeculativeConfig
from surefoot.structured.constraint import Constraint

FORMAT_VERSION = 1
REQUIRED = {"required": True}
PUBLIC_SPECIAL_METHODS = {"__call__", "__enter__", "__exit__", "__aenter__", "__aexit__"}


# Comparing


def breaking_changes(released, current):
    """Lists, one line each, what a user of the `released` section would find broken in the `current` one."""
    changes = []
    for owner, released_members in released.items():
        if owner not in current:
            changes.append(f"{owner} is gone")
            continue
        for member, traits in released_members.items():
            if member in current[owner]:
                changes += [f"{owner}: {member} {change}" for change in _changed_traits(traits, current[owner][member])]
            else:
                changes.append(f"{owner}: {member} is gone")
        for member, traits in current[owner].items():
            if traits.get("required") and not released_members.get(member, {}).get("required"):
                changes.append(f"{owner}: {member} is newly required")
    return changes


def _changed_traits(released, current):
    for trait, before in released.items():
        after = current.get(trait)
        if trait == "required":  # a member may become optional
            continue
        if trait in ("choices", "types", "bases", "labels"):  # these may grow
            is_unrestricted = after is None and trait in ("choices", "types")
            if not is_unrestricted:
                yield from (f"has lost {item!r} from its {trait}" for item in before if item not in after)
        elif after != before:
            yield f"has changed its {trait} from {before!r} to {after!r}"


def _as_json(value):
    """A default as the snapshot stores it. Only the name of a path is kept, as the rest depends on the checkout."""
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_unset=True)
    return json.loads(json.dumps(value, default=lambda other: other.name if isinstance(other, Path) else repr(other)))


# The library


def read_exports():
    """The names in `surefoot`, with the members of each class and the parameters of everything callable."""
    section = {"surefoot": {}}
    for name in surefoot.__all__:
        export = getattr(surefoot, name, None)
        if inspect.isclass(export):
            section["surefoot"][name] = {"bases": _public_bases(export)} if issubclass(export, Exception) else {}
            section |= _read_class(name, export)
        elif export is not None:
            section["surefoot"][name] = {}
            section[f"{name}()"] = _parameters(export)
    indices = torch.zeros(1, dtype=torch.long)
    prefixes = surefoot.Prefixes(indices[None], indices, indices, indices)  # its attributes exist only on an instance
    section["Prefixes"] |= {name: {"kind": "attribute"} for name in vars(prefixes) if not name.startswith("_")}
    return section


def _public_bases(error_class):
    bases = error_class.__mro__[1:-2]  # up to Exception
    return [base.__name__ for base in bases if base.__module__ == "builtins" or base.__name__ in surefoot.__all__]


def _read_class(name, cls):
    if issubclass(cls, Exception):
        return {}
    section = {name: {}}
    is_protocol = typing.Protocol in cls.__bases__
    if not is_protocol and not issubclass(cls, BaseModel):  # a model's parameters are under "options"
        section[f"{name}()"] = _parameters(cls)
    section |= _read_attributes(name, cls)
    for member, function in _own_members(cls).items():
        if inspect.isfunction(function):
            section[name][member] = {"kind": "async method" if inspect.iscoroutinefunction(function) else "method"}
            section[f"{name}.{member}()"] = _parameters(function)
    return section


def _own_members(cls):
    """The public members that Surefoot defines, as opposed to those inherited from a library."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        if base.__module__.startswith("surefoot")
        for name, member in vars(base).items()
        if name in PUBLIC_SPECIAL_METHODS or not name.startswith("_")
    }


def _read_attributes(path, cls):
    """Fields and properties. A dataclass that is reached only through a field is named by that field."""
    names = [name for name, member in _own_members(cls).items() if isinstance(member, property)]
    nested = {}
    if dataclasses.is_dataclass(cls):
        for name, annotation in typing.get_type_hints(cls).items():
            names.append(name)
            if dataclasses.is_dataclass(annotation):
                nested |= _read_attributes(f"{path}.{name}", annotation)
    return {path: {name: {"kind": "attribute"} for name in names}, **nested}


def _parameters(function):
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]
    members = {}
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):  # callers never see these names
            members["*" if parameter.kind is parameter.VAR_POSITIONAL else "**"] = {}
            continue
        traits = dict(REQUIRED) if parameter.default is parameter.empty else {"default": _as_json(parameter.default)}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            traits["position"] = position
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            traits["by_keyword"] = True
        members[parameter.name] = traits
    return members


def read_options():
    """Each group of options, with defaults and choices."""
    groups = {
        "SamplingParams": surefoot.SamplingParams,
        "engine options": EngineConfig,
        "server options": ServerConfig,
        "speculative_config": SpeculativeConfig,
        "structured_outputs": Constraint,
    }
    return {
        group: {field.alias or name: _option_traits(field) for name, field in model.model_fields.items()}
        for group, model in groups.items()
    }


def _option_traits(field):
    if field.is_required():
        return dict(REQUIRED)
    traits = {"default": _as_json(field.get_default(call_default_factory=True))}
    if choices := _literal_values(field.annotation):
        traits["choices"] = choices
    return traits


def _literal_values(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [value for argument in typing.get_args(annotation) for value in _literal_values(argument)]


# The commands


def read_commands():
    """`surefoot` and each of its subcommands, with their arguments and flags."""
    parser = _parser_of("surefoot")
    [subcommands] = [action.choices for action in parser._actions if action.nargs == argparse.PARSER]
    section = {"surefoot": _arguments(parser)}
    for name in subcommands:
        section[f"surefoot {name}"] = _arguments(_parser_of("surefoot", name))
    return section


def documented_scripts(checkout):
    """The `python -m surefoot.bench.NAME` commands that a checkout's docs give."""
    pages = [checkout / "README.md", *(checkout / "docs").glob("*.md")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    return sorted(set(re.findall(r"python -m surefoot\.bench(?:\.[a-z_]+)+", text)))


def read_scripts(commands):
    """The arguments and flags of each `python -m` command. A command that does not run is left out."""
    parsers = {command: _parser_of(command.removeprefix("python -m ")) for command in commands}
    return {command: _arguments(parser) for command, parser in parsers.items() if parser is not None}


def _parser_of(module, *words):
    """Runs `python -m MODULE WORDS --help` in this process, and returns the parser that answers, if any does."""
    with (
        mock.patch.object(sys, "argv", [module, *words, "--help"]),
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # that the module is already imported
        contextlib.suppress(SystemExit),
    ):
        try:
            runpy.run_module(module, run_name="__main__")
        except ImportError as error:
            if f"No module named {module}" not in str(error):
                raise
    return print_help.call_args.args[0] if print_help.called else None


def _arguments(parser):
    """Flags by name, and positional arguments by their place."""
    positionals = [action for action in parser._actions if not action.option_strings]
    members = {f"argument {place}": _argument_traits(action) for place, action in enumerate(positionals, 1)}
    return members | {flag: _argument_traits(action) for action in parser._actions for flag in action.option_strings}


def _argument_traits(action):
    is_required = action.required and action.nargs != "*"
    traits = dict(REQUIRED) if is_required else {"default": _flag_default(action)}
    traits["values"] = 1 if action.nargs is None else action.nargs
    if isinstance(action, argparse._AppendAction):
        traits["repeatable"] = True
    if action.choices:
        traits["choices"] = list(action.choices)
    return traits


def _flag_default(action):
    """A flag that stands for an option leaves its default to that option, and only states it in its help."""
    if action.default not in (None, argparse.SUPPRESS):
        return _as_json(action.default)
    stated = re.search(r"[Dd]efault: (\S+?)\)?\.?$", action.help or "")
    return stated and stated[1]


# The server


def read_requests(url):
    """The routes of a running server, and the fields of each object in their request bodies."""
    openapi = json.loads(_call(url, "/openapi.json"))
    section = {"routes": {}}
    for path in ("/", "/openapi.json"):  # these are not in the OpenAPI document
        _call(url, path)
        section["routes"][f"GET {path}"] = {}
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            section["routes"][route] = {}
            if "requestBody" in operation:
                body = operation["requestBody"]["content"]["application/json"]["schema"]
                section |= _read_fields(f"{route} body", [body], openapi["components"]["schemas"])
    return section


def _alternatives(schemas, definitions):
    """Flattens references and unions."""
    for schema in schemas:
        if "$ref" in schema:
            yield from _alternatives([definitions[schema["$ref"].rpartition("/")[2]]], definitions)
        elif "anyOf" in schema or "oneOf" in schema:
            yield from _alternatives(schema.get("anyOf") or schema["oneOf"], definitions)
        else:
            yield schema


def _read_fields(path, schemas, definitions):
    """The fields of a value that fits any of `schemas`, and those of the objects inside it."""
    alternatives = list(_alternatives(schemas, definitions))
    objects = [schema for schema in alternatives if "properties" in schema]
    items = [schema["items"] for schema in alternatives if "items" in schema]
    section = {path: {}} if objects else {}
    for name in sorted({name for schema in objects for name in schema["properties"]}):
        field_schemas = [schema["properties"][name] for schema in objects if name in schema["properties"]]
        is_required = all(name in schema.get("required", ()) for schema in objects)
        section[path][name] = _field_traits(field_schemas, is_required, definitions)
        section |= _read_fields(f"{path}.{name}", field_schemas, definitions)
    if items:
        section |= _read_fields(f"{path}[]", items, definitions)
    return section


def _field_traits(schemas, is_required, definitions):
    default = next((schema["default"] for schema in schemas if "default" in schema), None)
    traits = dict(REQUIRED) if is_required else {"default": default}
    alternatives = list(_alternatives(schemas, definitions))
    if types := {schema.get("type") for schema in alternatives} - {None, "null"}:
        traits["types"] = sorted(types)
    choices = {value for schema in alternatives for value in schema.get("enum", ())}
    choices |= {schema["const"] for schema in alternatives if "const" in schema}
    if choices:
        traits["choices"] = sorted(choices)
    return traits


# The constraint forces text, so the reply has drafts whatever the model, and the metrics on drafts get their labels.
_GENERATION = {"guided_choice": ["a reply of several tokens"], "return_token_ids": True, "return_token_sources": True}
_CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
_SAMPLE_REQUESTS = {
    "/v1/chat/completions": {**_CHAT, **_GENERATION, "max_tokens": 32, "logprobs": True, "top_logprobs": 1},
    "/v1/completions": {"prompt": "Hello", **_GENERATION, "max_tokens": 32, "logprobs": 1},
    "/v1/models": None,
    "/tokenize": {"prompt": "Hello", "return_token_strs": True},
    "/detokenize": {"tokens": [5]},
}
_KEYED_BY_DATA = ("_by_source", "logprobs.top_logprobs")


def read_responses(url):
    """The fields in a running server's answers to a sample request for each route."""
    section = {}
    for path, body in _SAMPLE_REQUESTS.items():
        section |= _read_keys(f"{path} response", json.loads(_call(url, path, body)))
    return section


def _read_keys(path, value):
    if path.endswith(_KEYED_BY_DATA):
        return {}
    if isinstance(value, list) and value:
        return _read_keys(f"{path}[]", value[0])
    if not isinstance(value, dict):
        return {}
    section = {path: {key: {} for key in value}}
    for key, inner in value.items():
        section |= _read_keys(f"{path}.{key}", inner)
    return section


def read_metrics(url):
    """The name, type and labels of each of a running server's own metrics."""
    read_responses(url)  # some labels appear only once a request with drafts has ended
    metrics = {}
    for family in text_string_to_metric_families(_call(url, "/metrics")):
        if family.name.startswith("surefoot:") and not family.name.endswith("_created"):
            labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            metrics[family.name] = {"type": family.type, "labels": sorted(labels)}
    return {"/metrics": metrics}


def _call(url, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url + path, data, {"Content-Type": "application/json"})
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(request, timeout=120) as response:
        return response.read().decode()


# Writing a snapshot


def _one_member_a_line(value, depth=0):
    """JSON that is indented down to the members, so that a change to the surface is a line of a diff."""
    member_depth = 3
    if depth == member_depth or not isinstance(value, dict) or not value:
        return json.dumps(value)
    indent = "  " * depth
    lines = [f"{indent}  {json.dumps(key)}: {_one_member_a_line(inner, depth + 1)}" for key, inner in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def main():
    parser = argparse.ArgumentParser(description="Prints the surface of the checkout in the working directory.")
    parser.add_argument("url", help="The address of that checkout's server, such as http://127.0.0.1:8000.")
    url = parser.parse_args().url
    reading = {
        "format_version": FORMAT_VERSION,
        "release": version("surefoot"),
        "exports": read_exports(),
        "options": read_options(),
        "commands": read_commands(),
        "scripts": read_scripts(documented_scripts(Path.cwd())),
        "requests": read_requests(url),
        "responses": read_responses(url),
        "metrics": read_metrics(url),
    }
    print(_one_member_a_line(reading))


if __name__ == "__main__":
    main()
