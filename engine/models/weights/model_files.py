"""Finds and reads a config and its tensors, in a folder or on the Hugging Face hub."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HFValidationError, RepositoryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from surefoot.errors import ModelError, one_line


class ModelFiles:
    """Reads config.json at once, and fetches weights only when they are asked for."""

    def __init__(self, name: str | Path, revision: str | None) -> None:
        self.name = str(name)
        folder = Path(os.path.expanduser(self.name))  # noqa: PTH111 (pathlib raises for an unknown user)
        self.folder = folder if self.name and folder.is_dir() else None
        self._revision = revision
        self._read: set[str] = set()
        if self.folder and revision:
            raise ModelError(f"{self.name!r} is a folder, which has no revision {revision!r}; remove that option")
        if (raw_config := self._read_json("config.json")) is None:
            raise self._not_found("it has no config.json, or the hub cannot be reached")
        self.raw_config = raw_config

    @cached_property
    def weight_files(self) -> dict[str, Path]:
        """The file of each tensor."""
        if single := self._find("model.safetensors"):
            names = [single.name]
        elif index := self._read_json("model.safetensors.index.json"):
            names = sorted(set(index.get("weight_map", {}).values()))
        else:
            return self._files_without_safetensors()
        files: dict[str, Path] = {}
        for name in names:
            if (path := single or self._find(name)) is None:
                raise ModelError(f"{self.name!r} lacks the shard {name!r}; download it again")
            with self._open(path) as tensors:
                files |= dict.fromkeys(tensors.keys(), path)
        return files

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in set(self.weight_files.values()))

    def fetched_folder(self) -> Path:
        """Where the config and the weights lie on this machine."""
        config = self._find("config.json")
        assert config is not None
        assert self.weight_files  # which fetches them
        return config.parent

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self._unchecked_tensor(name)
        if tensor.shape != shape or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise ModelError(
                f"{name!r} in {self.name!r} is {tensor.dtype} {list(tensor.shape)}, but its config calls for floats of "
                f"shape {list(shape)}; use the config.json that was saved with these weights"
            )
        return tensor

    def check_all_read(self) -> None:
        """A tensor that is left over means that the model is not what its config says."""
        for name in sorted(self.weight_files.keys() - self._read):
            if not self._is_spare(name):
                raise self._left_over(name)

    def _left_over(self, name: str) -> ModelError:
        return ModelError(
            f"the config of {self.name!r} has no place for the tensor {name!r}; "
            "use the config.json that was saved with these weights"
        )

    def _is_spare(self, name: str) -> bool:
        return name.endswith("inv_freq")  # older saves kept RoPE's table

    def _files_without_safetensors(self) -> dict[str, Path]:
        raise ModelError(
            f"{self.name!r} has no model.safetensors here or on the hub, and pickled weights are not read; "
            "convert it with transformers' save_pretrained"
        )

    def _unchecked_tensor(self, name: str) -> Tensor:
        if name not in self.weight_files:
            raise ModelError(f"{self.name!r} lacks the tensor {name!r} that its config calls for; download it again")
        self._read.add(name)
        return self._load(name)

    def _load(self, name: str) -> Tensor:
        """Each tensor has a mapping of its own, which goes when it does, so a file is never resident as a whole."""
        with self._open(self.weight_files[name]) as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        return tensor

    def _open(self, path: Path) -> Any:
        try:
            return safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise ModelError(f"{str(path)!r} is damaged ({one_line(error)}); download it again") from None

    def _not_found(self, cause: str) -> ModelError:
        return ModelError(
            f"cannot load the model {self.name!r}: {cause}; give a model's folder, or its hub name as org/name"
        )

    def _find(self, filename: str) -> Path | None:
        if self.folder is not None:
            return path if (path := self.folder / filename).is_file() else None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self._revision))
        except EntryNotFoundError:
            return None
        except GatedRepoError:
            raise ModelError(f"{self.name!r} is gated; ask for access on the hub, then run `hf auth login`") from None
        except (RepositoryNotFoundError, HFValidationError):
            raise self._not_found("no folder or public hub model has that name") from None
        except Exception as error:  # the hub's HTTP client has errors of its own
            raise self._not_found(f"fetching {filename} failed ({one_line(error, 160)})") from error

    def _read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self._find(filename)) is None:
            return None
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError, OSError) as error:
            raise ModelError(
                f"{filename} of {self.name!r} is not a JSON object ({one_line(error)}); restore it"
            ) from None
