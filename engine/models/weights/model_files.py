"""Finds a model's files, in a folder or on the Hugging Face hub, and picks the reader for its weights."""

import errno
import json
import os
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from surefoot.engine.models.weights.hub import HubError, hub_error, is_known_to_lack
from surefoot.engine.models.weights.safetensors_source import SafetensorsSource
from surefoot.engine.models.weights.source import WRONG_CONFIG_ADVICE, WeightSource
from surefoot.errors import ModelError, one_line

SAFETENSORS_NAMES = ("model.safetensors", "model.safetensors.index.json")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


class ModelFiles:
    """The files of a model or an EAGLE head. Reads config.json at once, and fetches the weights on first use."""

    def __init__(self, name: str | Path, revision: str | None) -> None:
        self.name = str(name)
        folder = Path(os.path.expanduser(self.name))  # noqa: PTH111 (pathlib raises for an unknown user)
        self.folder = folder if self.name and folder.is_dir() else None
        self._revision = revision
        if self.folder and revision:
            raise ModelError(f"{self.name!r} is a folder, which has no revision {revision!r}; remove that option")
        raw_config = self._read_json("config.json")
        if raw_config is None:
            raise self._not_found_error("it has no config.json")
        self.raw_config = raw_config

    @cached_property
    def weights(self) -> WeightSource:
        return self._open_weights()

    def local_folder(self) -> Path:
        """Fetches the weights, and returns the folder on this machine that holds them and the config."""
        _ = self.weights
        config_path = self._find("config.json")
        assert config_path is not None
        return config_path.parent

    def check_all_read(self) -> None:
        """Refuses a tensor that loading has not used, as the model is then not what its config says."""
        unused = [name for name in self.weights.unread_names() if not self._may_be_unused(name)]
        if unused:
            raise self._unused_tensor_error(unused[0])

    def _may_be_unused(self, name: str) -> bool:
        return name.endswith("inv_freq")  # older checkpoints store RoPE's frequencies

    def _open_weights(self) -> WeightSource:
        """Picks the reader by the files that there are."""
        if path := self._find_first(*SAFETENSORS_NAMES):
            return self._open_safetensors(path)
        raise ModelError(
            f"{self.name!r} has no model.safetensors here or on the hub, and pickled weights are not read; "
            "convert it with transformers' save_pretrained"
        )

    def _open_safetensors(self, path: Path) -> SafetensorsSource:
        """`path` is the one file of weights, or the index of the shards."""
        if path.suffix != ".json":
            return SafetensorsSource(self.name, [path])
        weight_map = self._parse_json(path).get("weight_map")
        if not (weight_map and isinstance(weight_map, dict)):
            raise ModelError(f"{path.name} of {self.name!r} has no weight_map; restore it")
        shards = sorted(set(map(str, weight_map.values())))
        return SafetensorsSource(self.name, map(self._find_shard, shards))

    def _find_first(self, *filenames: str) -> Path | None:
        """The first of these alternatives that can be had. A failure of the hub matters only if none can."""
        failures = []
        for filename in filenames:
            try:
                if path := self._find(filename):
                    return path
            except HubError as failure:
                failures.append(failure)
        if failures:
            raise failures[0]
        return None

    def _find_shard(self, filename: str) -> Path:
        path = self._find(filename)
        if path is None:
            raise ModelError(f"{self.name!r} lacks the shard {filename!r}; download it again")
        return path

    def _find(self, filename: str) -> Path | None:
        """The path of one of the model's files, downloaded if need be. None if the model has no such file.

        Raises `HubError` if that cannot be told, as going on without a file may silently change the replies.
        """
        if self.folder is not None:
            path = self.folder / filename
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self._revision))
        except LocalEntryNotFoundError as error:
            failure = hub_error(self.name, filename, error)
            # A mirror's 404 lacks the header by which the client knows a missing file.
            if failure.status == HTTPStatus.NOT_FOUND or is_known_to_lack(self.name, self._revision, filename):
                return None
            raise failure from error
        except EntryNotFoundError:
            return None
        except RevisionNotFoundError:
            raise ModelError(
                f"{self.name!r} has no revision {self._revision!r}; give a branch, tag or commit"
            ) from None
        except GatedRepoError:
            raise ModelError(f"{self.name!r} is gated; ask for access on the hub, then run `hf auth login`") from None
        except (RepositoryNotFoundError, HFValidationError):
            raise self._not_found_error("no folder or public hub model has that name") from None
        except Exception as error:  # the hub's HTTP client has errors of its own
            if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
                raise ModelError(
                    f"cannot save {filename} of {self.name!r} in the hub's cache ({error.strerror}); "
                    "free some space, or set HF_HOME to another folder"
                ) from error
            raise hub_error(self.name, filename, error) from error

    def _read_json(self, filename: str) -> dict[str, Any] | None:
        path = self._find(filename)
        return None if path is None else self._parse_json(path)

    def _parse_json(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError, OSError) as error:
            raise ModelError(
                f"{path.name} of {self.name!r} is not a JSON object ({one_line(error)}); restore it"
            ) from None

    def _not_found_error(self, cause: str) -> ModelError:
        return ModelError(
            f"cannot load the model {self.name!r}: {cause}; give a model's folder, or its hub name as org/name"
        )

    def _unused_tensor_error(self, name: str) -> ModelError:
        return ModelError(f"the config of {self.name!r} has no place for the tensor {name!r}; {WRONG_CONFIG_ADVICE}")
