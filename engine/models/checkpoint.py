"""Finds and reads a model's files, in a folder or on the Hugging Face hub. Only safetensors weights are read."""

import hashlib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HFValidationError, RepositoryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase

from surefoot.engine.models.architecture import Architecture, check_supported
from surefoot.errors import ModelError, one_line


class Checkpoint:
    """Reads the config and tokenizer at once, and fetches weights only when they are asked for."""

    def __init__(self, name: str | Path, revision: str | None = None, trust_remote_code: bool = False) -> None:
        self.name = str(name)
        folder = Path(os.path.expanduser(self.name))  # noqa: PTH111 (pathlib raises for an unknown user)
        self._folder = folder if self.name and folder.is_dir() else None
        self._revision = revision
        self._read: set[str] = set()
        if self._folder and revision:
            raise ModelError(f"{self.name!r} is a folder, which has no revision {revision!r}; remove that option")
        if (raw_config := self._read_json("config.json")) is None:
            raise self._not_found("it has no config.json, or the hub cannot be reached")
        self._raw_config = raw_config
        source, origin = str(self._folder or self.name), {"revision": revision, "trust_remote_code": trust_remote_code}
        try:
            self._config = AutoConfig.from_pretrained(source, **origin)
            self.tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                source, config=self._config, **origin
            )
        except Exception as error:  # transformers raises many kinds
            check_supported(self.name, raw_config)  # the likelier cause
            raise ModelError(
                f"cannot read the config or tokenizer of {self.name!r} ({one_line(error)}); restore its files"
            ) from error
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise ModelError(f"{self.name!r} has no tokenizer; save tokenizer.json beside its config.json")

    @cached_property
    def architecture(self) -> Architecture:
        check_supported(self.name, self._raw_config)
        return Architecture.of(self.name, self._config)

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        generation = self._read_json("generation_config.json") or {}
        listed = generation.get("eos_token_id", self._config.eos_token_id)
        ids = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        return frozenset(token for token in ids if isinstance(token, int))

    @cached_property
    def fingerprint(self) -> str:
        """Tells this model from others of its shape, by a few small weights. They are rounded to bfloat16, so a
        widened copy has the same one. Fine-tuning may leave the norms alone, hence the rows of projections."""
        shape, depth = self.architecture, len(self.architecture.windows)
        samples = [self.tensor("model.norm.weight", shape.hidden_size)]
        for layer in sorted({0, depth // 2, depth - 1}):
            name = f"model.layers.{layer}"
            values = self.tensor(f"{name}.self_attn.v_proj.weight", shape.kv_heads * shape.head_dim, shape.hidden_size)
            samples += [self.tensor(f"{name}.input_layernorm.weight", shape.hidden_size), values[:2].flatten()]
        rounded = torch.cat([sample.to(torch.bfloat16) for sample in samples]).view(torch.int16)
        return hashlib.sha256(json.dumps(rounded.tolist()).encode()).hexdigest()[:16]

    @cached_property
    def weight_files(self) -> dict[str, Path]:
        """The file of each tensor."""
        if single := self._find("model.safetensors"):
            names = [single.name]
        elif index := self._read_json("model.safetensors.index.json"):
            names = sorted(set(index.get("weight_map", {}).values()))
        else:
            raise ModelError(
                f"{self.name!r} has no model.safetensors here or on the hub, and pickled weights are not read; "
                "convert it with transformers' save_pretrained"
            )
        files: dict[str, Path] = {}
        for name in names:
            if (path := single or self._find(name)) is None:
                raise ModelError(f"{self.name!r} lacks the shard {name!r}; download it again")
            with self._open(path) as tensors:
                files |= dict.fromkeys(tensors.keys(), path)
        return files

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Each tensor has a mapping of its own, which goes when it does, so a file is never resident as a whole."""
        if name not in self.weight_files:
            raise ModelError(f"{self.name!r} lacks the tensor {name!r} that its config calls for; download it again")
        with self._open(self.weight_files[name]) as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        if tensor.shape != shape or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise ModelError(
                f"{name!r} in {self.name!r} is {tensor.dtype} {list(tensor.shape)}, but its config calls for floats of "
                f"shape {list(shape)}; use the config.json that was saved with these weights"
            )
        self._read.add(name)
        return tensor

    def check_all_read(self) -> None:
        """A tensor that is left over means that the model is not what its config says."""
        for name in sorted(self.weight_files.keys() - self._read):
            if name.startswith("model.layers.") and not name.endswith("inv_freq"):  # older saves kept RoPE's table
                raise ModelError(
                    f"the config of {self.name!r} has no place for the tensor {name!r}; "
                    "use the config.json that was saved with these weights"
                )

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
        if self._folder is not None:
            return path if (path := self._folder / filename).is_file() else None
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
