"""The routes."""

import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from importlib import resources
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Discriminator, Tag
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from surefoot.engine.core.engine_thread import EngineThread
from surefoot.engine.server.config import OPEN_PATHS, ServerConfig
from surefoot.engine.server.errors import ApiError, api_error, json_response
from surefoot.engine.server.generation import AdmissionControl, GenerationResponse
from surefoot.engine.server.metrics import Metrics
from surefoot.engine.server.protocol import (
    ChatRequest,
    CompletionRequest,
    Detokenize,
    Json,
    TokenizeChat,
    TokenizeText,
)
from surefoot.engine.server.request_limits import RequestLimitsMiddleware
from surefoot.engine.server.service import Service, prompts_of
from surefoot.errors import StoppedError, SurefootError

_PAGE = {
    "/": ("playground.html", "text/html"),
    "/playground.js": ("playground.js", "text/javascript"),
    "/playground.css": ("playground.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_ERRORS: dict[int | str, Json] = {"4XX": {"description": "OpenAI's error object."}}

Tokenize = Annotated[
    Annotated[TokenizeText, Tag("Text")] | Annotated[TokenizeChat, Tag("Chat")],
    Discriminator(lambda body: "Chat" if isinstance(body, dict) and "messages" in body else "Text"),
]


def make_app(engine_thread: EngineThread, name: str, defaults: Mapping[str, Any], config: ServerConfig) -> ASGIApp:
    # FastAPI's own documentation pages load their scripts from other hosts.
    app = FastAPI(title="Surefoot", version=version("surefoot"), docs_url=None, redoc_url=None, responses=_ERRORS)
    metrics = engine_thread.stats_logger = Metrics(engine_thread.engine, name)
    admission, service = (
        AdmissionControl(engine_thread, metrics, config.max_queued_requests),
        Service(engine_thread.engine.processor, name, defaults),
    )
    _add_model_routes(app, admission, service)

    @app.get("/health")
    async def health() -> Response:
        if engine_thread.stopped is not None:
            raise StoppedError(str(engine_thread.stopped))
        return Response()

    @app.get("/metrics")
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for path, (file, media_type) in _PAGE.items():
        app.add_api_route(path, _static(file, media_type), include_in_schema=False)
    for kind in (ApiError, SurefootError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_response)
    return RequestLimitsMiddleware(app, config, OPEN_PATHS)


def _add_model_routes(app: FastAPI, admission: AdmissionControl, service: Service) -> None:
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "surefoot"}
    card["max_model_len"] = service.processor.max_model_len

    def check(model: str | None) -> None:
        if model not in (None, "", service.name):
            message = f"the model {str(model)[:200]!r} is not served here; ask for {service.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest) -> Response:
        check(body.model)
        return GenerationResponse(admission, body.n, partial(service.chat, body))

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest) -> Response:
        check(body.model)
        return GenerationResponse(admission, body.n * len(prompts_of(body)), partial(service.completion, body))

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        check(model)
        return json_response(card)

    @app.post("/tokenize")
    async def tokenize(body: Tokenize, request: Request) -> Response:
        check(body.model)
        return json_response(await admission.prepare(request.scope, 1, partial(service.tokenize, body)))

    @app.post("/detokenize")
    async def detokenize(body: Detokenize, request: Request) -> Response:
        check(body.model)
        return json_response(await admission.prepare(request.scope, 1, partial(service.detokenize, body)))


def _static(file: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = (resources.files("surefoot.engine.server") / "static" / file).read_bytes()

    async def serve() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return serve


async def _error_response(_: Request, error: Exception) -> Response:
    return api_error(error).response()
