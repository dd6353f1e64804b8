"""The ASGI app and its routes."""

import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from importlib import resources
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Discriminator, Tag
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from surefoot.engine.core.engine_thread import EngineThread
from surefoot.engine.server.admission import AdmissionControl
from surefoot.engine.server.config import PUBLIC_PATHS, ServerConfig
from surefoot.engine.server.errors import ApiError, json_response, to_api_error
from surefoot.engine.server.generation import GenerationResponse
from surefoot.engine.server.large_bodies import LargeBodyRoute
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
from surefoot.engine.server.service import PreparedRequest, Service
from surefoot.errors import SurefootError
from surefoot.packages import package_version

_PLAYGROUND_FILES = {
    "/": ("playground.html", "text/html"),
    "/playground.js": ("playground.js", "text/javascript"),
    "/playground.css": ("playground.css", "text/css"),
}
_PLAYGROUND_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_ERROR_RESPONSES: dict[int | str, Json] = {"4XX": {"description": "OpenAI's error object."}}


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
    _add_model_routes(app, service, admission, partial(GenerationResponse, engine_thread, admission, metrics, pacer))
    _add_monitoring_routes(app, engine_thread, metrics, config.max_step_seconds)
    for path, (file_name, media_type) in _PLAYGROUND_FILES.items():
        app.add_api_route(path, _static_route(file_name, media_type), include_in_schema=False)
    for error_type in (ApiError, SurefootError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_type, _error_response)
    return RequestLimitsMiddleware(app, config, PUBLIC_PATHS)


def _add_model_routes(
    app: FastAPI,
    service: Service,
    admission: AdmissionControl,
    generate: Callable[[int, Callable[[], PreparedRequest]], Response],
) -> None:
    """Adds the routes that use the model. `generate` takes the number of sequences, and how to prepare them."""
    model_card = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "surefoot",
        "max_model_len": service.max_model_len,
    }

    def check_model(model: str | None) -> None:
        if model and model != service.model_name:
            message = f"the model {model[:200]!r} is not served here; ask for {service.model_name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest) -> Response:
        check_model(body.model)
        return generate(body.n, partial(service.prepare_chat, body))

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest) -> Response:
        check_model(body.model)
        return generate(body.n * len(body.prompts), partial(service.prepare_completion, body))

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card]})

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        check_model(model)
        return json_response(model_card)

    @app.post("/tokenize")
    async def tokenize(body: Tokenize, request: Request) -> Response:
        check_model(body.model)
        return json_response(await admission.run(request.scope, partial(service.tokenize, body)))

    @app.post("/detokenize")
    async def detokenize(body: Detokenize, request: Request) -> Response:
        check_model(body.model)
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


async def _error_response(_: Request, error: Exception) -> Response:
    return to_api_error(error).response()
