"""The errors that Surefoot raises on purpose. Each message is one line that names the cause and the mend."""


class SurefootError(Exception):
    """The base of every error here."""


class OptionError(SurefootError, ValueError):
    """An option is unknown, out of range, or at odds with another."""


class ModelError(SurefootError, ValueError):
    """A model cannot be found, read or run."""


class PromptError(SurefootError, ValueError):
    """A prompt is malformed or does not fit."""


class GrammarError(SurefootError, ValueError):
    """A constraint is malformed, or cannot be enforced."""


class GenerationError(SurefootError, RuntimeError):
    """A request began and could not be completed."""


class StoppedError(GenerationError):
    """The engine has died or been closed."""


def one_line(error: BaseException | str, limit: int = 300) -> str:
    """A library's message, folded so that it can be quoted in one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."
