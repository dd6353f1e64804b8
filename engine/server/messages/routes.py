"""The routes under /v1/messages."""

from functools import partial

from fastapi import FastAPI, Request, Response

from surefoot.engine.server.admission import AdmissionControl
from surefoot.engine.server.config import MESSAGES_PATH
from surefoot.engine.server.errors import json_response
from surefoot.engine.server.generation import Generate
from surefoot.engine.server.messages.protocol import MessagesRequest, ThinkingOn
from surefoot.engine.server.messages.translate import to_chat
from surefoot.engine.server.messages.writer import MessagesWriter
from surefoot.engine.server.service import PreparedRequest, Service


def add_messages_routes(app: FastAPI, service: Service, admission: AdmissionControl, generate: Generate) -> None:
    @app.post(MESSAGES_PATH)
    async def create_message(body: MessagesRequest) -> Response:
        service.check_model(body.model)
        return generate(1, partial(_prepare, service, body))

    @app.post(f"{MESSAGES_PATH}/count_tokens")
    async def count_tokens(body: MessagesRequest, request: Request) -> Response:
        service.check_model(body.model)
        count = await admission.run(request.scope, lambda: service.count_tokens(to_chat(body)))
        return json_response({"input_tokens": count})


def _prepare(service: Service, body: MessagesRequest) -> PreparedRequest:
    omits_thinking = isinstance(body.thinking, ThinkingOn) and body.thinking.display == "omitted"
    make_writer = partial(MessagesWriter, model_name=service.model_name, omits_thinking=omits_thinking)
    return service.prepare_translated(to_chat(body), make_writer)
