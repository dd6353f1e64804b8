"""Turns every failure into an HTTP status and an error object, in the shape of the route's API."""

import logging
import reprlib
import traceback
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from surefoot.engine.server.config import MESSAGES_PATH, RESPONSES_PATH
from surefoot.engine.server.json_encoding import DONE_EVENT, data_event, named_event, to_json
from surefoot.engine.server.messages.protocol import MessagesRequest
from surefoot.engine.server.protocol import ChatRequest, CompletionRequest, Json, UnsupportedError
from surefoot.engine.server.responses.protocol import ResponsesRequest
from surefoot.errors import (
    GenerationError,
    GrammarError,
    PromptError,
    StoppedError,
    SurefootError,
    WorkerLostError,
    one_line,
)
from surefoot.options import suggest

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    422: "generation_error",
    429: "rate_limit_error",
}
_ANTHROPIC_ERROR_TYPES = {**_ERROR_TYPES, 408: "timeout_error", 422: "api_error", 500: "api_error", 503: "api_error"}
_COMPLETION_FIELDS = {*ChatRequest.model_fields, *CompletionRequest.model_fields}
_MAX_MESSAGE_LENGTH = 2000
_MAX_FIELD_NAME_LENGTH = 200
# What pydantic calls members of unions in an error's location, beside names in title case or with brackets.
_UNION_MEMBERS = ("str", "bool", "constrained-str", "NamedTool", "AllowedTools")

_Problem = Mapping[str, Any]  # one of pydantic's validation errors


class ApiError(Exception):
    """A failure as the client sees it. `param` is the field at fault, and `code` a name for programs to match."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status = status
        self.headers = headers
        self._message = one_line(message, _MAX_MESSAGE_LENGTH)
        self._param = param
        self._code = code

    def response(self, scope: Scope) -> Response:
        return json_response(self._body(scope), self.status, self.headers)

    def last_events(self, scope: Scope, num_sent_events: int) -> str:
        """The events that end a stream with this error, when its status has already been sent."""
        body = self._body(scope)
        if _is_under(MESSAGES_PATH, scope):
            return named_event(body)
        if _is_under(RESPONSES_PATH, scope):
            # The API's event has the error's fields at the top, but OpenAI's client raises only if it finds `error`.
            return named_event({**body["error"], "type": "error", "sequence_number": num_sent_events, **body})
        return data_event(to_json(body)) + DONE_EVENT

    def _body(self, scope: Scope) -> Json:
        if _is_under(MESSAGES_PATH, scope):
            error_type = _ANTHROPIC_ERROR_TYPES.get(self.status, "invalid_request_error")
            details = {} if self._code is None else {"details": {"error_code": self._code}}
            return {"type": "error", "error": {"type": error_type, "message": self._message, **details}}
        error_type = _ERROR_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self._message, "type": error_type, "param": self._param, "code": self._code}}


def _is_under(route: str, scope: Scope) -> bool:
    return f"{scope['path']}/".startswith(f"{route}/")


class InvalidBodyError(HTTPException):
    """Carries pydantic's problems out of `Request.json`, where FastAPI would hide an exception of any other class."""

    def __init__(self, problems: Sequence[_Problem]) -> None:
        super().__init__(400)
        self.problems = problems


def queue_full() -> ApiError:
    return ApiError(429, "the queue is full; try again shortly", code="queue_full", headers={"Retry-After": "1"})


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def to_api_error(error: Exception, scope: Scope) -> ApiError:
    """Chooses the status for an exception. One that Surefoot did not raise on purpose is logged, and is a 500."""
    match error:
        case ApiError():
            return error
        case RequestValidationError():
            return _validation_error(error.errors(), scope)
        case InvalidBodyError():
            return _validation_error(error.problems, scope)
        case HTTPException():
            return ApiError(error.status_code, str(error.detail), headers=error.headers)
        case StoppedError():
            return ApiError(503, str(error), code="engine_stopped")
        case WorkerLostError():
            return ApiError(503, str(error), code="compiler_lost", headers={"Retry-After": "1"})
        case GenerationError():  # not a 5xx, as sending it again would fail again
            return ApiError(422, str(error), code="generation_failed")
        case GrammarError():
            return ApiError(400, str(error), code="constraint_refused")
        case PromptError() if "max_model_len" in str(error):
            return ApiError(400, str(error), code="context_length_exceeded")
        case SurefootError():
            return ApiError(400, str(error))
    # The error's message is left out, as it may quote a prompt.
    stack = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("surefoot").error("a request failed with %s\n%s", type(error).__name__, stack)
    return ApiError(500, f"the server failed on this request ({type(error).__name__}); see its log")


def _validation_error(problems: Sequence[_Problem], scope: Scope) -> ApiError:
    """A 400 that names one field of a body that pydantic refused."""
    problem = _most_telling(problems)
    path = _field_path(problem)
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UnsupportedError):
        message, field = cause.args
        place = f"{'.'.join(path)}: " if path else ""
        return ApiError(400, place + message, ".".join([*path, field]), "unsupported_parameter")
    if problem["type"] == "json_invalid":
        return ApiError(400, f"the body is not JSON ({cause}, at character {problem['loc'][-1]}); correct it")
    if not path:
        return ApiError(400, "the body is not a JSON object; send one, with Content-Type: application/json")

    name = one_line(".".join(path), _MAX_FIELD_NAME_LENGTH)
    if isinstance(cause, SurefootError):
        return ApiError(400, f"{name}: {cause}", name)
    if problem["type"] == "extra_forbidden":
        advice = _advice_for_unknown_field(name, scope) if len(path) == 1 else "leave it out"
        return ApiError(400, f"unknown field {name!r}; {advice}", name, "unknown_parameter")
    if problem["type"] == "missing":
        return ApiError(400, f"{name} is missing; give it", name, "missing_required_parameter")
    rule = problem["msg"].replace("Input should", "it should")
    return ApiError(400, f"{name} cannot be {reprlib.repr(problem['input'])}: {rule}", name)


def _most_telling(problems: Sequence[_Problem]) -> _Problem:
    """Picks one of the problems with the first bad field.

    A union has a problem for each of its members. The deepest, and of those one that is not just a wrong type, is
    about the member that the client meant.
    """
    first_field = problems[0]["loc"][:2]
    candidates = [problem for problem in problems if problem["loc"][:2] == first_field]
    return max(candidates, key=_how_telling)


def _how_telling(problem: _Problem) -> tuple[int, bool, bool]:
    is_unsupported = isinstance(problem.get("ctx", {}).get("error"), UnsupportedError)
    return len(_field_path(problem)), is_unsupported, not problem["type"].endswith("_type")


def _field_path(problem: _Problem) -> list[str]:
    """The problem's location within the body, without pydantic's names for the members of unions."""
    location = [str(part) for part in problem["loc"]]
    path = [part for part in location[1:] if not _is_union_member(part)]
    if problem["type"] == "extra_forbidden" and path[-1:] != location[-1:]:
        path.append(location[-1])  # the client's unknown field only looked like a member's name
    return path


def _is_union_member(part: str) -> bool:
    return part in _UNION_MEMBERS or "[" in part or part.istitle()


def _advice_for_unknown_field(name: str, scope: Scope) -> str:
    known: Collection[str] = _COMPLETION_FIELDS
    for route, body_type in ((RESPONSES_PATH, ResponsesRequest), (MESSAGES_PATH, MessagesRequest)):
        if _is_under(route, scope):
            if name in body_type.renamed:
                return f"this route calls it {body_type.renamed[name]!r}"
            known = body_type.model_fields
    suggestion = suggest(name, known)
    is_another_routes = name in _COMPLETION_FIELDS
    return suggestion if suggestion.startswith("did you") and not is_another_routes else "leave it out"
