"""Finds the GGUF file that a model's name stands for: a path, a folder or a hub repository, perhaps with a tag."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from huggingface_hub import HfApi

from surefoot.engine.models.weights.file_store import FileStore
from surefoot.engine.models.weights.hub import QUICK_TIMEOUT_SECONDS, HubError, hub_error, is_cached
from surefoot.engine.models.weights.model_files import SAFETENSORS_NAMES, VOCABULARY_FILES
from surefoot.engine.models.weights.names import as_path
from surefoot.errors import ModelError

_MAGIC = b"GGUF"
_SUFFIX = ".gguf"
_SHARD_NAME = re.compile(r"(.*)-([0-9]{5})-of-((?!00000)[0-9]{5})(\.gguf)", re.IGNORECASE)
_TAG = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q[0-9]|MXFP4|NVFP4|B?FP?16|FP?32)\w*", re.IGNORECASE)
_DRAFTER_NAME = re.compile(r"(?:mtp|eagle3|dflash|dspark)-[^/]*$")  # lower case only, as in llama.cpp
_OTHER_MODEL_FILES = {*SAFETENSORS_NAMES, "adapter_config.json"}


def find_gguf(name: str | Path, revision: str | None, for_tokenizer: bool = False) -> Path | None:
    """The path of the file or of a shard, with all shards downloaded. None if `name` is some other kind of model.

    With `for_tokenizer`, a tokenizer's own files come before a GGUF file, and that may be of any architecture.
    """
    name = str(name)
    path = as_path(name)
    is_named_gguf = name.lower().endswith(_SUFFIX)
    if os.path.isfile(path):  # noqa: PTH113 (pathlib raises for a name that is too long)
        if not (is_named_gguf or _starts_as_gguf(path)):
            return None
        if revision:
            raise ModelError(f"{name!r} is a file, which has no revision {revision!r}; remove that option")
        return path
    if name and os.path.isdir(path):  # noqa: PTH112
        return _find_in(FileStore(name, revision), None, for_tokenizer)
    store, _, tag = name.rpartition(":")
    if store and tag and (os.path.isdir(as_path(store)) or _is_hub_name(store)):  # noqa: PTH112
        return _find_in(FileStore(store, revision), tag, for_tokenizer)
    if name.endswith(_SUFFIX):
        raise ModelError(f"there is no file {name!r}; give a GGUF file's path, or a hub name such as org/name:Q4_K_M")
    if "gguf" in name.lower() and _is_hub_name(name):
        with contextlib.suppress(HubError):  # the cache may still hold a model of another format
            return _find_in(FileStore(name, revision), None, for_tokenizer)
    return None


def has_gguf_magic(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def shard_names(filename: str) -> list[str]:
    """The names of all the shards of which this is one, or else only this name."""
    match = _SHARD_NAME.fullmatch(filename)
    if match is None:
        return [filename]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def _starts_as_gguf(path: Path) -> bool:
    """Some programs store their models under names with no suffix."""
    try:
        return has_gguf_magic(path)
    except OSError:
        return False


def _is_hub_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None


def _find_in(store: FileStore, tag: str | None, for_tokenizer: bool) -> Path | None:
    filenames, failure = store.list_files()
    if store.folder is not None and tag is None:  # a folder further down is another model's
        filenames = [name for name in filenames if "/" not in name]
    preferred = VOCABULARY_FILES if for_tokenizer else _OTHER_MODEL_FILES
    if tag is None and any(name in preferred for name in filenames):
        return None
    all_models = _models(filenames)
    models = {stem: name for stem, name in all_models.items() if not _DRAFTER_NAME.search(name)} or all_models
    matches = list(models) if tag is None else _matching(models, tag)
    if tag is not None and _DRAFTER_NAME.match(f"{tag}-"):  # as in :mtp, or a drafter's whole name
        kind = tag.partition("-")[0]
        drafters = {stem: name for stem, name in all_models.items() if name.rpartition("/")[2].startswith(f"{kind}-")}
        if drafter_matches := _matching(drafters, tag):
            models = drafters
            matches = drafter_matches
    if len(matches) == 1:
        shards = shard_names(models[matches[0]])
        if store.folder is None and not (failure or for_tokenizer or is_cached(store.name, store.revision, shards[0])):
            _check_architecture_on_hub(store, all_models)
        first, *_ = map(store.find_shard, shards)
        return first
    if failure and not matches:
        raise hub_error(store.name, f"a GGUF file for {tag!r}" if tag else "a GGUF file", failure)
    if not models:
        if tag is None:
            return None
        raise ModelError(f"{store.name!r} has no GGUF files; remove ':{tag}', or name a repository that has them")
    choices = _choices(matches or models)
    cause = "has several GGUF files" if matches else "has no GGUF file"
    raise ModelError(
        f"{store.name!r} {cause}{f' for {tag!r}' if tag else ''}; "
        f"choose one of {', '.join(choices)}, as in {store.name}:{choices[0]}"
    )


def _check_architecture_on_hub(store: FileStore, stems: Iterable[str]) -> None:
    """Refuses an architecture before the download, if the hub tells it.

    The hub describes one file of its own choice. So it is believed only if all are versions of one model.
    """
    # Imported late, as it needs the gguf package.
    from surefoot.engine.models.gguf.families.registry import check_architecture

    if len({_TAG.sub("", stem.rpartition("/")[2]).lower() for stem in stems}) > 1:
        return
    try:
        info = HfApi().model_info(store.name, revision=store.revision, expand=["gguf"], timeout=QUICK_TIMEOUT_SECONDS)
        architecture = (info.gguf or {}).get("architecture")
    except Exception:  # the file's own header is checked in any case
        return
    if architecture and isinstance(architecture, str) and architecture != "clip":  # a projector's
        check_architecture(store.name, architecture)


def _models(filenames: Iterable[str]) -> dict[str, str]:
    """One file of each model, by its stem. A model that is there both whole and in shards is taken whole."""
    models: dict[str, str] = {}
    for filename in sorted(filenames, key=len):
        basename = filename.rpartition("/")[2].lower()
        is_companion = "mmproj" in basename or ("imatrix" in basename and not _TAG.search(basename))
        if basename.endswith(_SUFFIX) and not is_companion and not basename.startswith("."):
            models.setdefault(_stem(filename), filename)
    return models


def _stem(filename: str) -> str:
    """The name without its suffix and its shard's number."""
    if match := _SHARD_NAME.fullmatch(filename):
        return match[1]
    return filename[: -len(_SUFFIX)] if filename.lower().endswith(_SUFFIX) else filename


def _tag_of(stem: str) -> str:
    return [stem, *_TAG.findall(stem)][-1].upper()


def _matching(stems: Collection[str], tag: str) -> list[str]:
    """The models that have this name, or else this tag, or else this word in their name."""
    word = re.compile(rf"(?:^|[-./]){re.escape(tag)}(?:$|[-./])", re.IGNORECASE)
    return (
        [stem for stem in stems if stem == _stem(tag)]
        or [stem for stem in stems if _tag_of(stem) == tag.upper()]
        or [stem for stem in stems if word.search(stem)]
    )


def _choices(stems: Collection[str]) -> list[str]:
    """What to write for each model: its tag, or its name where the tag is not its alone."""
    tags = [_tag_of(stem) for stem in stems]
    return sorted(tag if tags.count(tag) == 1 else stem for stem, tag in zip(stems, tags, strict=True))
