"""Gives each request of an ASGI application the span that `spanloom proxy` would give it.

app.add_middleware(spanloom.asgi.TraceMiddleware, host=host)
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any
from urllib.parse import quote

from ._host import Host
from ._native import Exchange

__all__ = ["TraceMiddleware"]

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[Message, Receive, Send], Awaitable[None]]

# The most messages that are read before the application is called.
_MAX_AHEAD = 4096


class TraceMiddleware:
    """Bodies are read as they pass, and are never changed.

    The request's span is the current one, and its `traceparent` header names that span.
    """

    def __init__(self, app: Application, host: Host) -> None:
        self.app, self.host = app, host

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, self._flushing(send))
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers = list(scope["headers"])
        target = scope.get("raw_path") or quote(scope["path"], errors="replace").encode()
        if scope.get("query_string"):
            target += b"?" + scope["query_string"]
        version = scope.get("http_version", "1.1")
        exchange = self.host._exchange(scope["method"], target, version, headers)
        if exchange is None:
            return await self.app(scope, receive, send)

        tap = _Tap(exchange, receive, send)
        try:
            await tap.read_ahead()
            span, context = exchange.start()
            others = [pair for pair in headers if pair[0] not in (b"traceparent", b"tracestate")]
            # Not a copy: middleware further out reads what the router writes here.
            scope["headers"] = others + context
            span.__enter__()
            try:
                await self.app(scope, tap.receive, tap.send)
            except Exception as error:
                if not tap.has_client_left:
                    span.record_exception(error)
                    exchange.fail()
                raise
            finally:
                span._leave()
        finally:
            exchange.close()

    def _flushing(self, send: Send) -> Send:
        """uvicorn ends by raising its signal again, and then `atexit` does not run."""

        async def flush_and_send(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown."):
                await asyncio.to_thread(self.host.flush, self.host._exit_timeout)
            await send(message)

        return flush_and_send


class _Tap:
    def __init__(self, exchange: Exchange, receive: Receive, send: Send) -> None:
        self._exchange, self._receive, self._send = exchange, receive, send
        self._ahead: deque[Message] = deque()
        self.has_client_left = False

    async def read_ahead(self) -> None:
        """While some model has sampling settings of its own, sampling needs the model's name."""
        while self._exchange.awaits_body() and len(self._ahead) < _MAX_AHEAD:
            self._ahead.append(await self._observe())
            if self.has_client_left:
                break

    async def receive(self) -> Message:
        return self._ahead.popleft() if self._ahead else await self._observe()

    async def _observe(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.request":
            self._exchange.request_data(message.get("body", b""), message.get("more_body", False))
        elif message["type"] == "http.disconnect":
            self.has_client_left = True
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind == "http.response.start":
            headers = list(message.get("headers", ()))
            added = self._exchange.response_head(message["status"], headers)
            message = {**message, "headers": headers + added}
        elif self.has_client_left:
            pass
        elif kind == "http.response.body":
            self._exchange.response_data(message.get("body", b""), message.get("more_body", False))
        elif kind in ("http.response.pathsend", "http.response.zerocopysend"):
            self._exchange.response_data(b"", message.get("more_body", False))
        try:
            await self._send(message)
        except OSError:
            self.has_client_left = True
            raise
