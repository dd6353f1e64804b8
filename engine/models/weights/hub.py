"""Tells a file that a hub model lacks from one that the hub failed to deliver."""

import contextlib
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

from surefoot.errors import ModelError, one_line

QUICK_TIMEOUT_SECONDS = 3  # for a question that loading can do without


class HubError(ModelError):
    """A file is not in the cache, and the hub has not said whether it exists."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # of the hub's answer, or None if it was not reached


def hub_error(model: str, filename: str, error: BaseException) -> HubError:
    """Explains a failed download. The client reports most failures as a missing file, with the reason as cause."""
    cause = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
    status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
    if isinstance(cause, OfflineModeIsEnabled):
        fault = "the hub is not asked, as HF_HUB_OFFLINE is set"
        advice = "unset that"
    else:
        fault = f"the hub failed ({f'HTTP {status}' if status else one_line(cause, 160)})"
        advice = "try again once it answers"
    message = f"cannot load the model {model!r}: {filename} is not in the cache, and {fault}"
    return HubError(f"{message}; {advice}, or give the model's folder", status)


def is_cached(model: str, revision: str | None, filename: str) -> bool:
    with contextlib.suppress(ValueError):  # not a hub name
        return isinstance(huggingface_hub.try_to_load_from_cache(model, filename, revision=revision), str)
    return False


def hub_confirms(model: str, revision: str | None, filename: str) -> bool:
    """Whether the hub says that the file exists. It is asked once, where a download would retry for 23 seconds."""
    with contextlib.suppress(Exception):  # the hub's HTTP client has errors of its own
        url = huggingface_hub.hf_hub_url(model, filename, revision=revision)
        huggingface_hub.get_hf_file_metadata(url, timeout=QUICK_TIMEOUT_SECONDS)
        return True
    return False


def is_known_to_lack(model: str, revision: str | None, filename: str) -> bool:
    """Whether the cache shows that the model has no such file: from an earlier 404, or from a whole download."""
    with contextlib.suppress(Exception):  # not a hub name, or no listing is cached, or this client keeps none
        cached = huggingface_hub.try_to_load_from_cache(model, filename, revision=revision)
        if cached is not None:
            return not isinstance(cached, str)  # a path, or the mark of a missing file
        return all(file.path != filename for file in huggingface_hub.get_cached_repo_tree(model, revision=revision))
    return False


def cached_snapshot(model: str, revision: str | None) -> Path | None:
    """The cache's folder for this revision of the model, however few of its files are there."""
    with contextlib.suppress(Exception):  # the client has several errors for a model that is not cached
        return Path(
            huggingface_hub.snapshot_download(model, revision=revision, local_files_only=True, allow_patterns=[])
        )
    return None
