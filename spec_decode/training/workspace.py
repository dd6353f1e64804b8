"""The folder that holds a training run's replies and progress, so that it can be resumed."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from surefoot.errors import OptionError

Group = Literal["own", "own-held-out", "generated", "generated-held-out"]

_FORMAT_VERSION = 1


class Workspace:
    """`identity` is all that the saved work depends on. A run with another is refused."""

    def __init__(self, output: Path, identity: Mapping[str, Any]) -> None:
        self.folder = output / "work"
        self.weights = self.folder / "fitting.safetensors"
        self._record = self.folder / "progress.json"
        self._progress: dict[str, Any] = {"format_version": _FORMAT_VERSION, "identity": identity, "recording": 0.0}
        if self._record.is_file():
            self._resume(identity)
        elif output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise OptionError(f"{str(output)!r} is not an empty folder or a run to resume; give another --output")

    def _resume(self, identity: Mapping[str, Any]) -> None:
        try:
            self._progress = json.loads(self._record.read_bytes())
            version, saved = self._progress["format_version"], dict(self._progress["identity"])
        except (ValueError, KeyError, TypeError, OSError):
            raise OptionError(f"{str(self._record)!r} is damaged; give another --output") from None
        if version != _FORMAT_VERSION:
            raise OptionError(
                f"{str(self.folder)!r} was written by a later Surefoot; upgrade, or give another --output"
            )
        for name in (name for name, value in identity.items() if saved.get(name) != value):
            raise OptionError(
                f"the run in {str(self.folder.parent)!r} began with another {name}; repeat its command to resume it, "
                "or give another --output"
            )

    @property
    def recording_seconds(self) -> float:
        return float(self._progress["recording"])

    def note_recording(self, seconds: float) -> None:
        self._progress["recording"] = seconds
        partial = self._record.with_suffix(".partial")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(self._progress))
            partial.replace(self._record)
        except OSError as error:
            raise OptionError(
                f"cannot write to {str(self.folder)!r} ({error.strerror}); give another --output"
            ) from None

    def path_of(self, group: Group, index: int) -> Path:
        return self.folder / f"{index:08}.{group}.safetensors"

    def examples(self, group: Group) -> list[Path]:
        return sorted(self.folder.glob(f"*.{group}.safetensors"))

    @property
    def has_room(self) -> bool:
        """Whether another batch of replies would leave the disk usable."""
        return shutil.disk_usage(self.folder).free > 2e9

    def remove(self) -> None:
        self._record.unlink()  # first, or a part of the work could be taken for a run to resume
        shutil.rmtree(self.folder)
