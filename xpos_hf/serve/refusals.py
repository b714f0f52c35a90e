"""How the server refuses a request: in the form that OpenAI's clients show, and before reading a large one."""

from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send


def refusal_response(message: str, status: int) -> JSONResponse:
    """`detail` is for Transformers' own client."""
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}, "detail": message}, status)


async def bad_request(_: Any, error: Exception) -> JSONResponse:
    return refusal_response(str(error), 400)


class BodyLimit:
    """Starlette's own limit raises inside the task in which the stock server listens for a hang-up, and is lost."""

    def __init__(self, app: ASGIApp, max_bytes: int) -> None:
        self._app, self._max_bytes = app, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        declared, body, has_more = int(dict(scope["headers"]).get(b"content-length", 0)), bytearray(), True
        while has_more and max(declared, len(body)) <= self._max_bytes:
            if (message := await receive())["type"] == "http.disconnect":
                return
            body += message.get("body", b"")
            has_more = message.get("more_body", False)
        if max(declared, len(body)) > self._max_bytes:
            response = refusal_response(f"A request may hold at most {self._max_bytes:,} bytes.", 413)
            return await response(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)
