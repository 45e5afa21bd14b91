"""What stands before the API and the page: who may ask, and how much they may send."""

import asyncio
import base64
import hmac
import re
import socket
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inkgpt.recipes.assistant.listening import is_loopback

MAX_BODY_BYTES = 1 << 20
SECONDS_TO_SEND_BODY = 30
SECONDS_TO_SHUT_DOWN = 3
# The browser loads nothing from elsewhere, and no other site may put the page in a frame.
POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


class Refused(Exception):
    """An HTTP error, in OpenAI's shape."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        self.status = status
        kind = ERROR_TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": 'Basic realm="InkGPT"'}, 429: {"Retry-After": "1"}}
        return JSONResponse(self.body, self.status, headers.get(self.status))


class Gate:
    """ASGI middleware. The app behind it gets each body whole, and within the limit."""

    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self.app, self.key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # the lifespan; `listen` turns WebSockets off
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            self.check(request.headers)
            unread: list[Message] = [{"type": "http.request", "body": await read_body(request)}]
        except Refused as refusal:
            return await refusal.response()(scope, receive, send)
        except ClientDisconnect:
            return None

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"content-security-policy", POLICY)]
            await send(message)

        return await self.app(scope, receive_again, send_with_policy)

    def check(self, headers: Headers) -> None:
        """A page on any site can make a browser send requests to this computer: directly, when they carry the site
        as their Origin, or by pointing the site's name at 127.0.0.1, when they carry it as their Host."""
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            raise Refused(403, "requests from other sites' pages are not accepted", "forbidden_origin")
        if self.key is None:
            if not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
                raise Refused(403, "without a key, the server answers only as localhost or 127.0.0.1", "forbidden_host")
        elif not hmac.compare_digest(key_in(headers), self.key.encode()):
            raise Refused(401, "the key is missing or wrong", "invalid_api_key")


def key_in(headers: Headers) -> bytes:
    """Programs send it as a bearer token, and browsers as the password of any user name."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode() if scheme.lower() == "bearer" else b""


async def read_body(request: Request) -> bytes:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(SECONDS_TO_SEND_BODY):
            chunks = request.stream()
            while max(declared, len(body)) <= MAX_BODY_BYTES:
                if not (chunk := await anext(chunks, b"")):
                    return bytes(body)
                body += chunk
    except TimeoutError:
        raise Refused(408, f"the request did not arrive within {SECONDS_TO_SEND_BODY} seconds") from None
    raise Refused(413, f"the request is larger than the limit of {MAX_BODY_BYTES:,} bytes", "request_too_large")


def gated_server(app: ASGIApp, key: str | None) -> uvicorn.Server:
    options: dict[str, Any] = {"log_level": "warning", "ws": "none", "timeout_graceful_shutdown": SECONDS_TO_SHUT_DOWN}
    return uvicorn.Server(uvicorn.Config(Gate(app, key), **options))


def listen(app: ASGIApp, listener: socket.socket, key: str | None) -> None:
    """Until Ctrl-C."""
    with suppress(KeyboardInterrupt):
        gated_server(app, key).run([listener])
