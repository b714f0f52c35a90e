"""What surrounds every request: the key, the limit on its size, and ending it well when either side goes away."""

import asyncio
import hmac
import json
import logging
import uuid
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import InputError, first_line
from .refusals import Refusal

logger = logging.getLogger(__name__)


class Gate:
    """The app finds the `body` in the request's state, and `exits`, which is closed however the request ends."""

    def __init__(self, app: ASGIApp, max_bytes: int, api_key: str | None) -> None:
        self._app, self._max_bytes, self._api_key = app, max_bytes, api_key
        self.stopping = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, sent = Headers(scope=scope), list[Message]()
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
        kind, _, key = headers.get("authorization", "").partition(" ")
        if self._api_key and scope["path"] != "/health":
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
            if kind.lower() != "bearer" or not is_right:
                raise Refusal("The API key is wrong or missing. Send it as `Authorization: Bearer KEY`.", status=401)
        if (body := await self._body(int(headers.get("content-length", 0)), receive)) is None:
            return
        scope = {**scope, "state": {"body": body, "exits": exits}}
        app = asyncio.ensure_future(self._app(scope, asyncio.Queue[Message]().get, send))
        hang_up = asyncio.ensure_future(receive())
        exits.callback(app.cancel), exits.callback(hang_up.cancel)
        await asyncio.wait([app, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if app.done():
            app.result()

    async def _body(self, declared: int, receive: Receive) -> bytes | None:
        """A large one is refused before it is read. `None` means that the client has gone."""
        body, has_more = bytearray(), True
        while has_more and max(declared, len(body)) <= self._max_bytes:
            if (message := await receive())["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            has_more = message.get("more_body", False)
        if max(declared, len(body)) > self._max_bytes:
            raise Refusal(f"A request may hold at most {self._max_bytes:,} bytes.", status=413)
        return bytes(body)


def _as_refusal(error: BaseException) -> Refusal:
    if isinstance(error, InputError):
        return error if isinstance(error, Refusal) else Refusal(str(error))
    logger.error("A request failed: %s", first_line(error))
    return Refusal(f"The server failed: {first_line(error)}", status=500)


async def _refuse(refusal: Refusal, sent: list[Message], send: Send) -> None:
    """A stream that has begun gets the error as its last event."""
    body = json.dumps(refusal.body)
    if not sent:
        headers = [(b"content-type", b"application/json"), (b"content-length", str(len(body)).encode())]
        await send({"type": "http.response.start", "status": refusal.status, "headers": headers})
    elif "headers" in sent[-1] or sent[-1].get("more_body"):
        body = f"data: {body}\n\n"
    else:
        return
    await send({"type": "http.response.body", "body": body.encode()})
