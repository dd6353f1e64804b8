"""The base class of every group of options, which refuses unknown names and values out of range."""

import difflib
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, ValidationError

from surefoot.errors import OptionError, SurefootError

_MAX_NAME_LENGTH = 200  # in an error


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns advice for an unknown name: the closest known name, or else all of them."""
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"the choices are {', '.join(choices)}"


def without_later_unknowns(
    model: type[BaseModel], given: Mapping[str, Any], is_ignored: Callable[[str], bool] = lambda _: False
) -> dict[str, Any]:
    """Keeps the model's fields and the first unknown name. Only that is reported, and each would cost an error."""
    known = {field.alias or name: None for name, field in model.model_fields.items()}
    unknown = (name for name in given if name not in known and not is_ignored(name))
    return {name: given[name] for name in (*known, *islice(unknown, 1)) if name in given}


class Options(BaseModel):
    """A pydantic model that raises a one-line `OptionError` in place of a `ValidationError`."""

    model_config = ConfigDict(
        extra="forbid", validate_assignment=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    if not TYPE_CHECKING:  # type checkers keep the signature that pydantic derives from the fields

        def __init__(self, /, **options: Any) -> None:
            options = self._without_foreign_options(options)
            with self._raising_option_errors():
                super().__init__(**without_later_unknowns(type(self), options))

        def __setattr__(self, name: str, value: Any) -> None:
            with self._raising_option_errors():
                super().__setattr__(name, value)

    @classmethod
    def _without_foreign_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        """A subclass can override this to drop or refuse names that it knows, but has no field for."""
        return options

    @classmethod
    @contextmanager
    def _raising_option_errors(cls) -> Iterator[None]:
        """Turns pydantic's first complaint into our error. An error from one of our validators passes through."""
        try:
            yield
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem.get("ctx", {}).get("error")
            if isinstance(cause, SurefootError):
                raise cause from None
            name = str(problem["loc"][0])[:_MAX_NAME_LENGTH] if problem["loc"] else "a name"
            if problem["type"] in ("extra_forbidden", "no_such_attribute"):
                known = [field.alias or key for key, field in cls.model_fields.items()]
                raise OptionError(f"unknown option {name!r}; {suggest(name, known)}") from None
            rule = problem["msg"].replace("Input should", "it should")
            raise OptionError(f"{name} cannot be {reprlib.repr(problem['input'])}: {rule}") from None
