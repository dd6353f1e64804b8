"""Reads sampling defaults from the entries of a generation_config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surefoot.errors import OptionError
from surefoot.files import read_document
from surefoot.options import suggest
from surefoot.sampling.params import SamplingParams

# The entries that are read, and the sampling option that each sets.
_OPTION_BY_KEY = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
    "max_new_tokens": "max_tokens",
    "skip_special_tokens": "skip_special_tokens",
}


def read_generation_config(path: Path) -> dict[str, Any]:
    """Reads a file, or the generation_config.json in a folder."""
    if path.is_dir():
        path /= "generation_config.json"
    document = read_document(path, "generation config")
    if not isinstance(document, dict):
        raise OptionError(f'the generation config {str(path)!r} is not a mapping; write it like {{"temperature": 0.7}}')
    return document


def sampling_entries(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that set a sampling option to something other than its default. Their values are not checked."""
    return {
        key: generation_config[key]
        for key, option in _OPTION_BY_KEY.items()
        if generation_config.get(key) not in (None, SamplingParams.model_fields[option].default)
    }


def sampling_options(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the entries, and returns them as keywords of `SamplingParams`."""
    for key in entries:
        if key not in _OPTION_BY_KEY:
            advice = "give max_new_tokens" if key == "max_tokens" else suggest(key, _OPTION_BY_KEY)
            raise OptionError(f"{key!r} is not a sampling default; {advice}")
    options = {_OPTION_BY_KEY[key]: value for key, value in entries.items() if value is not None}
    return SamplingParams(**options).model_dump(exclude_unset=True)
