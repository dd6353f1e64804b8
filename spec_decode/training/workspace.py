"""The `work` folder of a training run, which holds all that is needed to resume it.

    progress.json                 the format version, the run's identity, and the seconds spent recording
    INDEX.SPLIT.safetensors       one `Example`
    fitting.safetensors           the trainer's checkpoint of an EAGLE-3 head
    fitting-dspark.safetensors    that of a DSpark head; the examples serve both

These names and keys are a stored format. Changing one needs a new format version.
"""

import contextlib
import errno
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from surefoot.errors import OptionError
from surefoot.spec_decode.training.settings import Method

Split = Literal["own", "own-held-out", "generated", "generated-held-out"]
"""Whether a prompt is the user's own or a built-in one, and whether it is held out for evaluation."""

_FORMAT_VERSION = 1
_MIN_FREE_DISK_BYTES = 2e9


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turns a failed write into an error that says how to go on."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = "free some space, and repeat the command to resume" if is_full else "give another --output"
        raise OptionError(f"cannot write to {str(folder)!r} ({error.strerror}); {advice}") from None


class Workspace:
    """Opens the work folder under `output`, to resume a run or to start one. Opening writes nothing.

    `identity` names all that the saved work depends on. Resuming with another identity is refused.
    """

    def __init__(self, output: Path, identity: Mapping[str, Any]) -> None:
        self._folder = output / "work"
        self._progress_path = self._folder / "progress.json"
        self._partial_progress_path = self._progress_path.with_suffix(".partial")
        self._progress: dict[str, Any] = {"format_version": _FORMAT_VERSION, "identity": identity, "recording": 0.0}
        if self._progress_path.is_file():
            self._resume(identity)
        elif output.exists() and not self._is_unused(output):
            raise OptionError(f"{str(output)!r} is not an empty folder or a run to resume; give another --output")

    def _is_unused(self, output: Path) -> bool:
        """Whether the folder is empty, but for what a run leaves if its first write fails."""
        leftovers = (self._folder, self._partial_progress_path)
        return output.is_dir() and not self._folder.is_file() and all(path in leftovers for path in output.rglob("*"))

    def _resume(self, identity: Mapping[str, Any]) -> None:
        try:
            self._progress = json.loads(self._progress_path.read_bytes())
            version = self._progress["format_version"]
            saved_identity = dict(self._progress["identity"])
        except (ValueError, KeyError, TypeError, OSError):
            raise OptionError(f"{str(self._progress_path)!r} is damaged; give another --output") from None
        if version != _FORMAT_VERSION:
            raise OptionError(
                f"{str(self._folder)!r} was written by a later Surefoot; upgrade, or give another --output"
            )
        changed = [name for name, value in identity.items() if saved_identity.get(name) != value]
        if changed:
            raise OptionError(
                f"the run in {str(self._folder.parent)!r} began with another {changed[0]}; "
                "repeat its command to resume it, or give another --output"
            )

    @property
    def recording_seconds(self) -> float:
        """The time spent recording replies, earlier runs included."""
        return float(self._progress["recording"])

    def save_progress(self, recording_seconds: float) -> None:
        """Writes progress.json atomically, and creates the folder if need be."""
        self._progress["recording"] = recording_seconds
        with writing_to(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._partial_progress_path.write_text(json.dumps(self._progress))
            self._partial_progress_path.replace(self._progress_path)

    def checkpoint_path(self, method: Method) -> Path:
        return self._folder / ("fitting.safetensors" if method == "eagle3" else f"fitting-{method}.safetensors")

    def example_path(self, split: Split, index: int) -> Path:
        return self._folder / f"{index:08}.{split}.safetensors"

    def example_paths(self, split: Split) -> list[Path]:
        """The examples that have been recorded."""
        return sorted(self._folder.glob(f"*.{split}.safetensors"))

    @property
    def has_disk_space(self) -> bool:
        """Whether another batch of replies would leave the disk usable."""
        return shutil.disk_usage(self._folder).free > _MIN_FREE_DISK_BYTES

    def remove(self) -> None:
        self._progress_path.unlink()  # first, so that a half-removed folder is not taken for a run to resume
        shutil.rmtree(self._folder)
