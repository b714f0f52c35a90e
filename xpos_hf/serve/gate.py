"""Middleware for every request: access control, size limits, and clean-up when the client or the server goes away."""

import asyncio
import json
import logging
import uuid
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import InputError, first_line
from .access import check_access
from .limits import LONG_REQUEST_BYTES, MAX_OPEN_BYTES, MAX_OPEN_REQUESTS, SECONDS_FOR_A_BODY
from .refusals import Refusal

logger = logging.getLogger(__name__)


class Gate:
    """ASGI middleware that puts the `body` in the request's state, with `exits`, a stack that is always closed."""

    def __init__(self, app: ASGIApp, max_bytes: int, api_key: str | None, host: str) -> None:
        self._app = app
        self._max_bytes = max_bytes
        self._api_key = api_key
        self._host = host
        self._open: dict[object, int] = {}  # The size of each request that is being answered.
        self.stopping = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        sent = list[Message]()
        own_id = (b"x-request-id", headers.get("x-request-id", uuid.uuid4().hex).encode("latin-1"))

        async def tracked_send(message: Message) -> None:
            sent[:] = [message]
            await send({**message, "headers": [*message["headers"], own_id]} if "headers" in message else message)

        async def send_until_cancelled(message: Message) -> None:
            if not work.cancelling():  # A stream may get one more turn before it learns of that.
                await tracked_send(message)

        with ExitStack() as exits:
            work = asyncio.ensure_future(self._answer(scope, receive, send_until_cancelled, exits))
            stop = asyncio.ensure_future(self.stopping.wait())
            await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
            error = work.exception() if work.done() else Refusal("The server is stopping.", status=503)
            work.cancel(), stop.cancel()
        if error is not None:
            await _refuse(_as_refusal(error), sent, tracked_send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send, exits: ExitStack) -> None:
        headers = Headers(scope=scope)
        check_access(headers, scope["path"], self._api_key, self._host)
        declared = int(headers.get("content-length", 0))
        if scope["path"] != "/health":
            exits.callback(self._open.pop, exits, None)
        try:
            async with asyncio.timeout(SECONDS_FOR_A_BODY):
                body = await self._body(declared, receive, None if scope["path"] == "/health" else exits)
        except TimeoutError:
            raise Refusal(f"The request did not arrive within {SECONDS_FOR_A_BODY} seconds.", status=408) from None
        if body is None:
            return
        scope = {**scope, "state": {"body": body, "exits": exits}}
        app = asyncio.ensure_future(self._app(scope, asyncio.Queue[Message]().get, send))
        hang_up = asyncio.ensure_future(receive())
        exits.callback(app.cancel), exits.callback(hang_up.cancel)
        await asyncio.wait([app, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if app.done():
            app.result()

    async def _body(self, declared: int, receive: Receive, request: object) -> bytes | None:
        """Read the request's body, or return `None` if the client has gone. An oversized one is refused unread."""
        body = bytearray()
        has_more = True
        while True:
            limit = self._max_bytes if request else 0
            if max(declared, len(body)) > limit:
                raise Refusal(f"A request may hold at most {limit:,} bytes.", status=413)
            if request:
                self._admit(request, len(body))
            if not has_more:
                return bytes(body)
            if (message := await receive())["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            has_more = message.get("more_body", False)

    def _admit(self, request: object, size: int) -> None:
        self._open[request] = size
        has_no_room = size > LONG_REQUEST_BYTES and sum(self._open.values()) > MAX_OPEN_BYTES
        if has_no_room or len(self._open) > MAX_OPEN_REQUESTS:
            del self._open[request]
            raise Refusal("The server has too many requests open. Try again shortly.", status=429)


def _as_refusal(error: BaseException) -> Refusal:
    if isinstance(error, InputError):
        return error if isinstance(error, Refusal) else Refusal(str(error))
    logger.error("A request failed: %s", first_line(error))
    return Refusal(f"The server failed: {first_line(error)}", status=500)


async def _refuse(refusal: Refusal, sent: list[Message], send: Send) -> None:
    """Send an error response. A stream that has already begun gets the error as its last event."""
    body = json.dumps(refusal.body)
    if not sent:
        headers = [(b"content-type", b"application/json"), (b"content-length", str(len(body)).encode())]
        await send({"type": "http.response.start", "status": refusal.status, "headers": headers})
    elif "headers" in sent[-1] or sent[-1].get("more_body"):
        body = f"data: {body}\n\n"
    else:
        return
    await send({"type": "http.response.body", "body": body.encode()})
