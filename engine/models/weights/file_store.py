"""Finds files by name, in a folder or on the Hugging Face hub."""

import errno
import json
import os
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from surefoot.engine.models.weights.hub import (
    HubError,
    cached_snapshot,
    hub_confirms,
    hub_error,
    is_cached,
    is_known_to_lack,
)
from surefoot.errors import ModelError, one_line

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
_NAME_ERRORS = (RevisionNotFoundError, GatedRepoError, RepositoryNotFoundError, HFValidationError)


class FileStore:
    """A folder, or a hub repository whose files are downloaded as they are asked for."""

    def __init__(self, name: str | Path, revision: str | None) -> None:
        self.name = str(name)
        folder = Path(os.path.expanduser(self.name))  # noqa: PTH111 (pathlib raises for an unknown user)
        self.folder = folder if self.name and folder.is_dir() else None
        self.revision = revision
        if self.folder and revision:
            raise ModelError(f"{self.name!r} is a folder, which has no revision {revision!r}; remove that option")

    def list_files(self) -> tuple[list[str], Exception | None]:
        """The names of the files, down to one folder deep.

        If the hub gives no list, they are those in its cache, and the hub's error comes with them.
        """
        if self.folder is not None:
            return _files_under(self.folder), None
        try:
            return HfApi().list_repo_files(self.name, revision=self.revision), None
        except Exception as error:  # the hub's HTTP client has errors of its own
            snapshot = cached_snapshot(self.name, self.revision)
            if snapshot is None and isinstance(error, _NAME_ERRORS):
                raise self._name_error(error) from None
            return [] if snapshot is None else _files_under(snapshot), error

    def read_model_config(self) -> dict[str, Any] | None:
        """config.json, or None if there is none."""
        return self._read_json("config.json")

    def _find_rare(self, filename: str, signs_of_use: Iterable[str]) -> Path | None:
        """As `_find`, for a file that few models have, and that whatever filled the cache may never have asked for.

        If one of `signs_of_use` is cached and this file is not, it is missing unless the hub says otherwise at once.
        """
        hub_model = self.name, self.revision
        if self.folder is None and not is_cached(*hub_model, filename):
            was_used = any(is_cached(*hub_model, sign) for sign in signs_of_use)
            if was_used and not hub_confirms(*hub_model, filename):
                return None
        return self._find(filename)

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

    def find_shard(self, filename: str) -> Path:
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
        hub_model = self.name, self.revision
        if is_known_to_lack(*hub_model, filename) and not hub_confirms(*hub_model, filename):
            return None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except LocalEntryNotFoundError as error:
            failure = hub_error(self.name, filename, error)
            # A mirror's 404 lacks the header by which the client knows a missing file.
            if failure.status == HTTPStatus.NOT_FOUND:
                return None
            raise failure from error
        except EntryNotFoundError:
            return None
        except _NAME_ERRORS as error:
            raise self._name_error(error) from None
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

    def _name_error(self, error: Exception) -> ModelError:
        if isinstance(error, RevisionNotFoundError):
            return ModelError(f"{self.name!r} has no revision {self.revision!r}; give a branch, tag or commit")
        if isinstance(error, GatedRepoError):
            return ModelError(f"{self.name!r} is gated; ask for access on the hub, then run `hf auth login`")
        return self._not_found_error("no folder or public hub model has that name")

    def _not_found_error(self, cause: str) -> ModelError:
        return ModelError(
            f"cannot load the model {self.name!r}: {cause}; give a model's folder or GGUF file, or its hub name as "
            "org/name, or as org/name:Q4_K_M for GGUF"
        )


def _files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]
