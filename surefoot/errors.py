"""The errors that Surefoot raises on purpose. Each message is one line: the cause, then how to fix it."""


class SurefootError(Exception):
    """The base class of all of Surefoot's errors."""


class OptionError(SurefootError, ValueError):
    """An option is unknown, out of range, or in conflict with another."""


class ModelError(SurefootError, ValueError):
    """A model cannot be found, read or run."""


class PromptError(SurefootError, ValueError):
    """A prompt is malformed, or does not fit in the context."""


class GrammarError(SurefootError, ValueError):
    """A constraint is malformed, or cannot be enforced."""


class GenerationError(SurefootError, RuntimeError):
    """A request was accepted but could not be completed. `text` is the reply so far, if there was one."""

    def __init__(self, *args: object, text: str | None = None) -> None:
        super().__init__(*args)
        self.text = text


class StoppedError(GenerationError):
    """The engine has died or been closed."""


class WorkerLostError(GenerationError):
    """A compile worker was killed, or could not start. The request is not at fault, and may be sent again."""


def one_line(error: BaseException | str, limit: int = 300) -> str:
    """Folds a message into one line and cuts it at `limit` characters, so that another error can quote it."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."
