"""Every failure as OpenAI's error object."""

import logging
import reprlib
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from surefoot.engine.server.json_encoding import to_json
from surefoot.engine.server.protocol import ChatRequest, CompletionRequest, Json, UnsupportedError
from surefoot.errors import GenerationError, GrammarError, PromptError, StoppedError, SurefootError, one_line
from surefoot.options import suggest

_TYPES = {401: "authentication_error", 404: "not_found_error", 422: "generation_error", 429: "rate_limit_error"}
_FIELDS = sorted({*ChatRequest.model_fields, *CompletionRequest.model_fields})


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status, self.headers = status, headers
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body: Json = {"error": {"message": one_line(message, 2000), "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)

    def last_events(self) -> str:
        """For a stream that has begun."""
        return f"data: {to_json(self.body)}\n\ndata: [DONE]\n\n"


def queue_full() -> ApiError:
    return ApiError(429, "the queue is full; try again shortly", None, "queue_full", {"Retry-After": "1"})


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestValidationError():
            return _malformed(error.errors())
        case HTTPException():
            return ApiError(error.status_code, str(error.detail), headers=error.headers)
        case StoppedError():
            return ApiError(503, str(error), code="engine_stopped")
        case GenerationError():  # not a 5xx, as sending it again would fail again
            return ApiError(422, str(error), code="generation_failed")
        case GrammarError():
            return ApiError(400, str(error), code="constraint_refused")
        case PromptError() if "max_model_len" in str(error):
            return ApiError(400, str(error), code="context_length_exceeded")
        case SurefootError():
            return ApiError(400, str(error))
    # Its message is left out, as it may quote a prompt.
    where = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("surefoot").error("a request failed with %s\n%s", type(error).__name__, where)
    return ApiError(500, f"the server failed on this request ({type(error).__name__}); see its log")


def _malformed(problems: Sequence[Mapping[str, Any]]) -> ApiError:
    """Of the complaints about a union, the deepest that is not about a type is about the form that was meant."""
    about_field = (each for each in problems if each["loc"][:2] == problems[0]["loc"][:2])
    problem = max(about_field, key=lambda each: (len(_path(each)), not each["type"].endswith("_type")))
    path, cause = _path(problem), problem.get("ctx", {}).get("error")
    if isinstance(cause, UnsupportedError):
        return ApiError(400, cause.args[0], ".".join([*path, cause.args[1]]), "unsupported_parameter")
    if problem["type"] == "json_invalid":
        return ApiError(400, f"the body is not JSON ({cause}, at character {problem['loc'][-1]}); correct it")
    if not (name := one_line(".".join(path), 200) if path else ""):
        return ApiError(400, "the body is not a JSON object; send one, with Content-Type: application/json")
    if isinstance(cause, SurefootError):
        return ApiError(400, f"{name}: {cause}", name)
    if problem["type"] == "extra_forbidden":
        is_close = len(path) == 1 and name not in _FIELDS and suggest(name, _FIELDS).startswith("did you")
        mend = suggest(name, _FIELDS) if is_close else "leave it out"
        return ApiError(400, f"unknown field {name!r}; {mend}", name, "unknown_parameter")
    if problem["type"] == "missing":
        return ApiError(400, f"{name} is missing; give it", name, "missing_required_parameter")
    rule = problem["msg"].replace("Input should", "it should")
    return ApiError(400, f"{name} cannot be {reprlib.repr(problem['input'])}: {rule}", name)


def _path(problem: Mapping[str, Any]) -> list[str]:
    """Without pydantic's names for the members of unions."""
    *inner, last = map(str, problem["loc"])
    members = ("str", "bool", "constrained-str")
    path = [part for part in (*inner, last)[1:] if "[" not in part and part not in members and not part.istitle()]
    path = [part for part in path if part not in ("NamedTool", "AllowedTools")]
    return path if path[-1:] == [last] or problem["type"] != "extra_forbidden" else [*path, last]
