"""The server's HTTP routes."""

import json
import time
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route, Router

from . import choices, responses
from .refusals import Refusal
from .requests import Request as NamesAModel
from .service import Service


def routes(service: Service) -> Router:
    listing = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "xpos-hf"}

    async def generate(kind: Any, request: Request) -> Response:
        exchange = await service.in_thread(partial(kind, service), request.state.body, request.state.exits)
        exchange.answer.start(service.engine, request.state.exits)
        if exchange.request.stream:
            return StreamingResponse(exchange.events(), media_type="text/event-stream")
        return Response(await exchange.whole(), media_type="application/json")

    async def models(request: Request) -> Response:
        service.check_name(name := request.path_params.get("name"), status=404)
        return JSONResponse(listing if name else {"object": "list", "data": [listing]})

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def load_model(request: Request) -> Response:
        """Answer the request to load a model, which `transformers chat` sends before its first message."""
        name = await service.in_thread(_model_in, request.state.body, request.state.exits)
        event = {"status": "ready", "model": name, "cached": True}
        try:
            service.check_name(name)
        except Refusal as refusal:
            event = {"status": "error", "model": name, "message": str(refusal)}
        return Response(f"data: {json.dumps(event)}\n\n", media_type="text/event-stream")

    async def unknown(request: Request) -> Response:
        raise Refusal(f"This server has no {request.method} {request.url.path[:200]}.", status=404)

    kinds = {
        "chat/completions": choices.ChatCompletion,
        "completions": choices.Completion,
        "responses": responses.Response,
    }
    return Router(
        [
            *(Route(f"/v1/{path}", partial(generate, kind), methods=["POST"]) for path, kind in kinds.items()),
            Route("/v1/models", models, methods=["GET", "OPTIONS"]),
            Route("/v1/models/{name:path}", models),
            Route("/health", health),
            Route("/load_model", load_model, methods=["POST"]),
            Route("/{path:path}", unknown, methods=["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]),
        ]
    )


def _model_in(body: bytes, _: Any) -> str | None:
    return NamesAModel.parse(body).model
