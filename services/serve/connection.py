"""The HTTP protocol of the server: uvicorn's fast httptools parser, with limits on the headers' size and time."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from capcritic.reward_server.http.limits import MAX_HEADER_BYTES


def protocol_with_header_timeout(seconds: float) -> type[HttpToolsProtocol]:
    """Returns a protocol class for uvicorn that drops a connection whose headers take over `seconds` to arrive."""

    class Protocol(_LimitedProtocol):
        header_timeout = seconds

    return Protocol


class _LimitedProtocol(HttpToolsProtocol):
    """One HTTP connection. It refuses oversized or slow headers, and ignores offers to upgrade the protocol."""

    header_timeout: float
    parser: Any
    _header_timer: asyncio.TimerHandle | None = None
    # The bytes received since the parser last handed over headers or a piece of a body. Without a limit on these,
    # it would buffer headers and trailers of any size.
    _buffered_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._buffered_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("This is not an HTTP request that the server takes.")
        else:
            if self._buffered_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The headers are over the limit of {MAX_HEADER_BYTES // 1024} KiB.")
        self._update_header_timer()

    def on_headers_complete(self) -> None:
        self._buffered_bytes = 0
        # A request that offers an upgrade is handled when it is parsed again, without the offer.
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            # The parser appends trailers to this list. A new list keeps them out of the request's own headers.
            self.headers = []

    def on_body(self, body: bytes) -> None:
        self._buffered_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _parse(self, data: bytes) -> bytes:
        """Feeds bytes to the parser, and returns any that are still to be parsed.

        Java's client and `curl --http2` offer to upgrade to HTTP/2, and the parser then drops the request's body. So
        such a request is returned without its Upgrade header, for a new parser to read from the start.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if self.parser.get_method() == b"CONNECT":
                raise httptools.HttpParserError from None
            head = self._request_head_without_upgrade()
            body_start = upgrade.args[0]
            self.parser = httptools.HttpRequestParser(self)
            return head + data[body_start:]
        return b""

    def _request_head_without_upgrade(self) -> bytes:
        """Returns the request line and the headers that were just parsed, without the Upgrade header."""
        method = self.parser.get_method()
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (method, self.url, version)]
        for name, value in self.headers:
            if name != b"upgrade":
                lines.append(b"%s: %s" % (name, value))
        return b"\r\n".join(lines) + b"\r\n\r\n"

    def _update_header_timer(self) -> None:
        """Runs the timer while headers are awaited. More bytes do not restart it, so a slow trickle still times out."""
        request_in_progress = self.cycle is not None and not self.cycle.response_complete
        if request_in_progress:
            self._cancel_header_timer()  # The request's own deadline takes over.
        elif self._header_timer is None:
            self._header_timer = self.loop.call_later(self.header_timeout, self.transport.abort)

    def _cancel_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
        self._header_timer = None
