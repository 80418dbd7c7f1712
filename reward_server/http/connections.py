"""Closing connections that never finish a request's headers, which uvicorn would keep for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


def protocol_with_header_deadline(seconds: float) -> type[H11Protocol]:
    """h11's, since httptools has no limit on the size of headers."""

    class Connection(H11Protocol):
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._watch()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._watch()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_timer()
            super().connection_lost(exc)

        def _watch(self) -> None:
            """The time runs from the first byte, so sending one now and then does not hold it off."""
            if self.cycle is not None and not self.cycle.response_complete:
                self._stop_timer()  # The request's own deadline takes over.
            elif self._timer is None:
                self._timer = self.loop.call_later(seconds, self.transport.abort)

        def _stop_timer(self) -> None:
            if self._timer:
                self._timer.cancel()
            self._timer = None

    return Connection
