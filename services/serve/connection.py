"""One HTTP connection: uvicorn's quick parser, with the limits that it lacks."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from capcritic.reward_server.http.limits import HEADER_BYTES


def protocol_with_header_deadline(seconds: float) -> type[HttpToolsProtocol]:
    return type("Connection", (_Connection,), {"header_seconds": seconds})


class _Connection(HttpToolsProtocol):
    header_seconds: float
    parser: Any
    _timer: asyncio.TimerHandle | None = None
    # Since the parser last finished a part of a request. It would hold headers, or a body's trailers, of any size.
    _unfinished_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._unfinished_bytes += len(data)
        try:
            while data:
                data = self._feed(data)
        except httptools.HttpParserError:
            self.send_400_response("This is not an HTTP request that the server takes.")
        else:
            if self._unfinished_bytes > HEADER_BYTES:
                self.send_400_response(f"The headers are over the limit of {HEADER_BYTES // 1024} KiB.")
        self._watch()

    def on_headers_complete(self) -> None:
        self._unfinished_bytes = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.headers = []  # Trailers go here, and not among the headers that the request is judged by.

    def on_body(self, body: bytes) -> None:
        self._unfinished_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _feed(self, data: bytes) -> bytes:
        """Gives what is left to parse.

        Java's client and `curl --http2` offer to change protocols, and the parser then drops the request's body. So
        such a request is read again, without the offer.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            if (method := self.parser.get_method()) == b"CONNECT":
                raise httptools.HttpParserError from None
            lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
            lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([*lines, b"", data[offer.args[0] :]])
        return b""

    def _watch(self) -> None:
        """The headers' time runs from their first byte, so sending one now and then does not hold it off."""
        if self.cycle is not None and not self.cycle.response_complete:
            self._stop_timer()  # The request's own deadline takes over.
        elif self._timer is None:
            self._timer = self.loop.call_later(self.header_seconds, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
