"""The ASGI app and its routes."""

import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from importlib import resources
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Discriminator, Tag
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from surefoot.engine.core.engine_thread import EngineThread
from surefoot.engine.server.admission import AdmissionControl
from surefoot.engine.server.config import PLAYGROUND_SCRIPTS, PUBLIC_PATHS, ServerConfig
from surefoot.engine.server.errors import ApiError, json_response, to_api_error
from surefoot.engine.server.generation import Generate, GenerationResponse
from surefoot.engine.server.large_bodies import LargeBodyRoute
from surefoot.engine.server.messages.routes import add_messages_routes
from surefoot.engine.server.metrics import Metrics
from surefoot.engine.server.pacing import Pacer
from surefoot.engine.server.protocol import (
    ChatRequest,
    CompletionRequest,
    Detokenize,
    Json,
    TokenizeChat,
    TokenizeText,
)
from surefoot.engine.server.request_limits import RequestLimitsMiddleware
from surefoot.engine.server.responses.routes import add_responses_routes
from surefoot.engine.server.responses.store import ResponseStore
from surefoot.engine.server.service import Service
from surefoot.errors import SurefootError
from surefoot.packages import package_version

_PLAYGROUND_FILES = {
    "/": ("playground.html", "text/html"),
    **{f"/{name}": (name, "text/javascript") for name in PLAYGROUND_SCRIPTS},
    "/playground.css": ("playground.css", "text/css"),
}
_PLAYGROUND_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_ERROR_RESPONSES: dict[int | str, Json] = {
    "4XX": {"description": "OpenAI's error object, or Anthropic's under /v1/messages."}
}


def _kind_to_tokenize(body: Any) -> str:
    is_chat = isinstance(body, TokenizeChat) or (isinstance(body, dict) and "messages" in body)
    return "Chat" if is_chat else "Text"


Tokenize = Annotated[
    Annotated[TokenizeText, Tag("Text")] | Annotated[TokenizeChat, Tag("Chat")],
    Discriminator(_kind_to_tokenize),
]


def make_app(
    engine_thread: EngineThread, metrics: Metrics, model_name: str, defaults: Mapping[str, Any], config: ServerConfig
) -> ASGIApp:
    """Builds the app, and has the engine thread report to `metrics`."""
    engine_thread.stats_logger = metrics
    # FastAPI's documentation pages are off, as they load their scripts from other hosts.
    app = FastAPI(
        title="Surefoot",
        version=str(package_version("surefoot")),
        docs_url=None,
        redoc_url=None,
        responses=_ERROR_RESPONSES,
    )
    app.router.route_class = LargeBodyRoute
    service = Service(engine_thread.engine, model_name, defaults, config.max_response_logprobs)
    admission = AdmissionControl(engine_thread, metrics, config)
    pacer = app.state.pacer = Pacer(lambda: engine_thread.num_open_sequences > 0)
    generate = partial(GenerationResponse, engine_thread, admission, metrics, pacer)
    _add_model_routes(app, service, admission, generate)
    add_responses_routes(app, service, generate, ResponseStore(config))
    add_messages_routes(app, service, admission, generate)
    _add_monitoring_routes(app, engine_thread, metrics, config.max_step_seconds)
    for path, (file_name, media_type) in _PLAYGROUND_FILES.items():
        app.add_api_route(path, _static_route(file_name, media_type), include_in_schema=False)
    for error_type in (ApiError, SurefootError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_type, _error_response)
    app.add_exception_handler(404, _no_such_route)
    return RequestLimitsMiddleware(app, config, PUBLIC_PATHS)


def _add_model_routes(app: FastAPI, service: Service, admission: AdmissionControl, generate: Generate) -> None:
    """Adds the routes for completions, for tokenizing, and for the list of models."""
    model_card = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "surefoot",
        "max_model_len": service.max_model_len,
    }

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest) -> Response:
        service.check_model(body.model)
        return generate(body.n, partial(service.prepare_chat, body))

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest) -> Response:
        service.check_model(body.model)
        return generate(body.n * len(body.prompts), partial(service.prepare_completion, body))

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card]})

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        service.check_model(model)
        return json_response(model_card)

    @app.post("/tokenize")
    async def tokenize(body: Tokenize, request: Request) -> Response:
        service.check_model(body.model)
        return json_response(await admission.run(request.scope, partial(service.tokenize, body)))

    @app.post("/detokenize")
    async def detokenize(body: Detokenize, request: Request) -> Response:
        service.check_model(body.model)
        return json_response(await admission.run(request.scope, partial(service.detokenize, body)))


def _add_monitoring_routes(
    app: FastAPI, engine_thread: EngineThread, metrics: Metrics, max_step_seconds: float
) -> None:
    @app.get("/health")
    async def health() -> Response:
        engine_thread.check_health(max_step_seconds)
        return Response()

    @app.get("/metrics")
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _static_route(file_name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = (resources.files("surefoot.engine.server") / "static" / file_name).read_bytes()

    async def serve() -> Response:
        return Response(content, headers=_PLAYGROUND_HEADERS, media_type=media_type)

    return serve


async def _error_response(request: Request, error: Exception) -> Response:
    return to_api_error(error, request.scope).response(request.scope)


async def _no_such_route(request: Request, _: Exception) -> Response:
    routes = [
        f"{method} {route.path_format}"
        for route in request.app.routes
        if isinstance(route, APIRoute) and route.include_in_schema
        for method in route.methods or ()
    ]
    message = f"Not Found: there is no route {request.scope['path'][:200]!r}; the routes are {', '.join(routes)}"
    return ApiError(404, message, code="route_not_found").response(request.scope)
