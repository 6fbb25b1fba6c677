"""Limits on the size and the time of a request's headers, which uvicorn lacks. They apply before any token is read."""

import asyncio
from http import HTTPStatus

from pydantic_core import to_json
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from txnflow.inference.server.messages import BODY_SECONDS, HEADER_SECONDS, MAX_HEADER_BYTES


class LimitedConnection(HttpToolsProtocol):
    _timer: asyncio.TimerHandle | None = None
    """It runs from the connection's start, or a later request's first byte, until that request has arrived."""
    _header_bytes_left = MAX_HEADER_BYTES
    """Each part of a body renews it, so that it also bounds the trailers of a chunked request."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._await_headers()
        while data and not self.transport.is_closing():
            part = data[: self._header_bytes_left]
            data = data[len(part) :]
            self._header_bytes_left -= len(part)
            super().data_received(part)
            if not self._header_bytes_left:
                message = f"The headers are longer than the limit of {MAX_HEADER_BYTES:,} bytes. Send fewer."
                self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "toolarge", message)

    def on_headers_complete(self) -> None:
        self._header_bytes_left = MAX_HEADER_BYTES
        self._stop_timer()
        # A route that reads the body gives up sooner, with an answer. This ends a body that no route is reading.
        self._timer = self.loop.call_later(2 * BODY_SECONDS, self.transport.close)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes_left = MAX_HEADER_BYTES
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes_left = MAX_HEADER_BYTES
        self._stop_timer()
        super().on_message_complete()

    def _await_headers(self) -> None:
        if not self._timer:
            message = f"The headers did not arrive within {HEADER_SECONDS} seconds. Send the request again."
            self._timer = self.loop.call_later(
                HEADER_SECONDS, self._refuse, HTTPStatus.REQUEST_TIMEOUT, "timeout", message
            )

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _refuse(self, status: HTTPStatus, kind: str, message: str) -> None:
        body = to_json({"error": {"message": message, "kind": kind}})
        headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
        self.transport.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{headers}\r\n\r\n".encode() + body)
        self.transport.close()
