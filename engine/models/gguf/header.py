"""Reads a GGUF file's metadata and its table of tensors, and refuses a file that is damaged."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import NDArray

from surefoot.engine.models.gguf.locate import has_gguf_magic, shard_names
from surefoot.engine.models.gguf.metadata import Metadata
from surefoot.errors import ModelError, one_line

_MAX_HEADER_BYTES = 64 << 20  # four times Gemma's, which has the largest vocabulary
_MAX_ENTRIES = 1 << 15  # of the metadata, or of the table of tensors
_MAX_ARRAY_ITEMS = 1 << 21
_MAX_RANK = 4
_STRING_LENGTH = struct.Struct("<Q")
_NEWER_TYPES = {42: "Q2_0", 43: "F8_E4M3"}  # llama.cpp has them, and the gguf package does not


class StoredTensor(NamedTuple):
    """Where a tensor lies in a file."""

    path: Path
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order
    offset: int
    nbytes: int

    def select(self, index: int) -> "StoredTensor":
        """One entry along the first axis, such as one expert's matrix."""
        nbytes = self.nbytes // self.shape[0]
        return self._replace(shape=self.shape[1:], offset=self.offset + index * nbytes, nbytes=nbytes)

    def map_rows(self) -> NDArray[np.uint8]:
        """[shape[0], bytes]. The file's pages stay resident for only as long as the array lives."""
        shape = self.shape[0], self.nbytes // self.shape[0]
        try:
            return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, shape))
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {str(self.path)!r} any more ({one_line(error)}); load it again") from None


@dataclass(frozen=True)
class Header:
    """What a model's file says of itself, or all its shards together."""

    path: Path  # of the first shard
    metadata: Metadata
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    """Reads the model that `path` holds, or of which it is any shard."""
    paths = [path.with_name(name) for name in shard_names(path.name)]
    for shard_path in paths:
        if len(paths) > 1 and not shard_path.is_file():
            raise ModelError(f"the shard {str(shard_path)!r} is missing; download it into that folder")
    shards = [_read_file(shard_path) for shard_path in paths]
    for number, shard in enumerate(shards):
        stated_count = shard.metadata.get("split.count", int, 1) or 1
        stated_number = shard.metadata.get("split.no", int, 0)
        if (stated_number, stated_count) != (number, len(shards)):
            raise ModelError(
                f"{str(shard.path)!r} is shard {stated_number + 1} of {stated_count}, which its name does not say; "
                f"keep all the shards in one folder, under names that end as in -00001-of-{stated_count:05}.gguf"
            )
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    total = sum(len(shard.tensors) for shard in shards)
    if any(shard.metadata.get("split.tensors.count", int, total) != len(tensors) for shard in shards):
        raise ModelError(f"the shards of {str(path)!r} do not belong together; download them again")
    return Header(paths[0], shards[0].metadata, tensors)


def _read_file(path: Path) -> Header:
    try:
        if not has_gguf_magic(path):
            raise ModelError(f"{str(path)!r} is not a GGUF file, as it does not start with GGUF; download it again")
        reader = _Reader(path)
        values = {name: _value(field) for name, field in reader.fields.items()}
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r} ({error.strerror}); check its path and permissions") from None
    except ModelError:
        raise
    except (ValueError, KeyError, struct.error) as error:
        raise ModelError(f"{str(path)!r} is damaged ({one_line(error, 160)}); download it again") from None
    return Header(path, Metadata(str(path), values), reader.stored_tensors)


def _value(field: ReaderField) -> Any:
    return field.parts[-1].tolist() if field.types[0] == GGUFValueType.ARRAY else field.contents()


class _Reader(GGUFReader):
    """The gguf package's reader, with a bound on every count and length, and with each array read in one piece.

    Its own makes several numpy arrays for each item, which takes seconds and a gigabyte for a large vocabulary.
    """

    def __init__(self, path: Path) -> None:
        self.stored_tensors: dict[str, StoredTensor] = {}
        self._path = path
        super().__init__(path)

    def _check_end(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError(f"it is cut short, or a length is wrong: its header runs past its {len(self.data)} bytes")
        if end > _MAX_HEADER_BYTES:
            raise ValueError(f"its header would take more than {_MAX_HEADER_BYTES >> 20} MiB")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if self.byte_order == "S":
            raise ModelError(f"{str(self._path)!r} is big-endian or damaged; download a little-endian file")
        self._check_end(offset + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _bounded(count, _MAX_ENTRIES, "metadata entries"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _bounded(count, _MAX_ENTRIES, "tensors"))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        item_type = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        count = _bounded(self._get(orig_offs + 4, np.uint64)[0], _MAX_ARRAY_ITEMS, "items in one array")
        start = orig_offs + 12
        if item_type == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        if item_type == GGUFValueType.STRING:
            items, end = self._get_strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[item_type], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY, item_type]

    def _get_strings(self, offset: int, count: int) -> tuple[NDArray[Any], int]:
        """Returns the strings, and the offset after them."""
        data = self.data.data[:_MAX_HEADER_BYTES]
        strings = []
        for _ in range(count):
            start = offset + _STRING_LENGTH.size
            offset = start + _STRING_LENGTH.unpack_from(data, offset)[0] if start <= len(data) else start
            if offset > len(data):
                self._check_end(offset)
            strings.append(str(data[start:offset], "utf-8"))
        return np.array(strings, dtype=object), offset

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """Checks that the tensors lie end to end, as llama.cpp does. That shows a wrong type, size or offset."""
        next_offset = 0
        for field in fields:
            *_, dims, (type_id,), (offset,) = field.parts
            if not 1 <= len(dims) <= _MAX_RANK or not dims.all() or field.name in self.stored_tensors:
                raise ValueError(f"the entry of the tensor {field.name[:80]!r} is not valid")
            shape = tuple(reversed(dims.tolist()))
            tensor_type = self._tensor_type(field.name, int(type_id))
            block_size, block_bytes = GGML_QUANT_SIZES[tensor_type]
            if shape[-1] % block_size or int(offset) != next_offset:
                raise ValueError(f"the size or offset of the tensor {field.name[:80]!r} is wrong")
            nbytes = math.prod(shape) // block_size * block_bytes
            start = int(start_offs) + next_offset
            if start + nbytes > len(self.data):
                raise ValueError(f"it is cut short: its {len(self.data)} bytes end before {field.name[:80]!r} does")
            self.stored_tensors[field.name] = StoredTensor(self._path, tensor_type, shape, start, nbytes)
            next_offset += nbytes + -nbytes % int(self.alignment)

    def _tensor_type(self, name: str, type_id: int) -> GGMLQuantizationType:
        try:
            return GGMLQuantizationType(type_id)
        except ValueError:
            raise unknown_type_error(self._path, name, _NEWER_TYPES.get(type_id, f"number {type_id}")) from None


def unknown_type_error(path: Path, tensor_name: str, type_name: str) -> ModelError:
    return ModelError(
        f"{tensor_name[:80]!r} in {str(path)!r} has the type {type_name}, which cannot be read; "
        "choose another file of the model, such as its Q4_K_M or Q8_0"
    )


def _bounded(count: Any, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"it claims {count} {what}")
    return int(count)
