"""The ASGI middleware that every request passes through.

It checks access, reads the body within a size limit, applies the deadline, turns errors into JSON, and records metrics.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from capcritic.common.deadline import Deadline
from capcritic.common.errors import (
    CapcriticError,
    DataError,
    DeadlineError,
    RequestError,
    RewardCodeError,
    SettingError,
)
from capcritic.reward_server.http import limits
from capcritic.reward_server.http.access import DOCS_FILES_PATH, PUBLIC_PATHS, Access
from capcritic.reward_server.http.bodies import SETS_PATH
from capcritic.reward_server.http.limits import HttpError
from capcritic.reward_server.http.metrics import Metrics
from capcritic.reward_server.http.work_queues import CapacityLimiter

# These routes take larger bodies than the scoring routes do.
_LARGE_BODY_LIMITS = {SETS_PATH: limits.MAX_SET_BODY_BYTES, "/v1/evaluate": limits.MAX_EVALUATE_BODY_BYTES}
# Each POST counts for this many bytes on top of its body, so the limit on bytes also bounds the number of requests.
_OVERHEAD_BYTES_PER_REQUEST = 64 * 1024
# The request times out a little after its deadline. Work that checks the deadline then fails first, and its error can
# say what it was waiting for.
_GRACE_SECONDS = 0.25
# The status in the metrics for a request whose client disconnected, as in nginx.
_CLIENT_CLOSED_REQUEST = 499
_RETRY_AFTER_STATUSES = (429, 503, 504)


class RequestMiddleware:
    """Wraps ASGI apps. All the apps that one instance wraps share its limits on the bytes of bodies in memory."""

    def __init__(self, access: Access, metrics: Metrics, deadline_seconds: float) -> None:
        self._access = access
        self._metrics = metrics
        self._deadline_seconds = deadline_seconds
        self._small_body_limiter = CapacityLimiter("requests", 128 * limits.MIB)
        self._large_body_limiter = CapacityLimiter("large uploads", 384 * limits.MIB)

    def wrap(self, app: ASGIApp, default_route_label: str = "other") -> ASGIApp:
        """Returns the app with this middleware around it. The app gets the body of a POST as `scope["body"]`.

        Metrics are labelled with the route that the app's router matched, or else with `default_route_label`.
        """

        async def wrapped_app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                await app(scope, receive, send)
                return

            started_at = time.perf_counter()
            status = None

            def send_and_record_status(message: Message) -> Awaitable[None]:
                nonlocal status
                status = message.get("status", status)
                return send(message)

            self._metrics.in_progress.inc()
            try:
                await self._handle_request(app, scope, receive, send_and_record_status)
            except ClientDisconnect:
                status = _CLIENT_CLOSED_REQUEST
            except Exception as error:
                # Once a response has started, it is too late to send an error in its place.
                if status is None:
                    response = _error_response(error)
                    await response(scope, receive, send_and_record_status)
            finally:
                self._metrics.in_progress.dec()

            route_label = getattr(scope.get("route"), "path_format", default_route_label)
            seconds = time.perf_counter() - started_at
            self._metrics.record_request(route_label, status or _CLIENT_CLOSED_REQUEST, seconds)

        return wrapped_app

    async def _handle_request(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Checks access, and then reads the body and calls the app, both within the deadline."""
        path = scope["path"]
        method = scope["method"]
        if path in PUBLIC_PATHS or path.startswith(f"{DOCS_FILES_PATH}/"):
            await app(scope, receive, send)
            return

        # Reversing the list makes the first value of a repeated header win.
        headers = dict(reversed(scope["headers"]))
        modifies_sets = path.startswith(SETS_PATH) and method != "GET"
        self._access.authorize(headers, modifies_sets)

        if path in _LARGE_BODY_LIMITS:
            body_reader = _BodyReader(self._large_body_limiter, _LARGE_BODY_LIMITS[path])
        else:
            body_reader = _BodyReader(self._small_body_limiter, limits.MAX_SCORE_BODY_BYTES)

        seconds = self._deadline_seconds
        if modifies_sets:
            seconds = max(seconds, limits.SET_DEADLINE_SECONDS)
        deadline = Deadline(seconds)
        try:
            with deadline.applied():
                async with asyncio.timeout(seconds + _GRACE_SECONDS):
                    if method == "POST":
                        content_length = int(headers.get(b"content-length", 0))
                        scope["body"] = await body_reader.read(receive, content_length)
                    await app(scope, receive, send)
        except TimeoutError:
            raise deadline.error() from None
        finally:
            body_reader.release()


class _BodyReader:
    """Reads one request's body, within the route's size limit and the server's limit on all bodies in memory.

    It reserves capacity as the bytes arrive, so a client cannot crowd others out just by announcing a large body.
    """

    def __init__(self, limiter: CapacityLimiter, max_bytes: int) -> None:
        self._limiter = limiter
        self._max_bytes = max_bytes
        self._reserved_bytes = 0

    async def read(self, receive: Receive, content_length: int) -> bytes:
        """Returns the whole body. Raises a 413 error if it is too large, or a 429 error if there is no room for it."""
        self._reserve(_OVERHEAD_BYTES_PER_REQUEST, body_size=content_length)

        body = bytearray()
        more_body = True
        while more_body:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk = message.get("body", b"")
            self._reserve(len(chunk), body_size=len(body) + len(chunk))
            body += chunk
            more_body = message.get("more_body", False)
        return bytes(body)

    def release(self) -> None:
        """Frees all the capacity that reading the body reserved."""
        self._limiter.release(self._reserved_bytes)

    def _reserve(self, extra_bytes: int, body_size: int) -> None:
        if body_size > self._max_bytes:
            raise HttpError(413, f"The body is over this route's limit of {self._max_bytes // limits.MIB} MiB.")
        self._limiter.acquire(extra_bytes)
        self._reserved_bytes += extra_bytes


def _error_response(error: Exception) -> JSONResponse:
    """Returns the response for a failed request. An unexpected error is logged with its traceback."""
    status = _error_status(error)
    if status == 500:
        logging.getLogger("uvicorn.error").error("A request failed.", exc_info=error)
        detail = _describe_without_traceback(error)
    else:
        detail = str(error)

    headers = {}
    if status in _RETRY_AFTER_STATUSES:
        headers["Retry-After"] = "1"
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse({"detail": detail}, status, headers)


def _error_status(error: Exception) -> int:
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, RequestError | DataError | SettingError):
        return 422
    if isinstance(error, RewardCodeError) or not isinstance(error, CapcriticError):
        return 500
    if isinstance(error, DeadlineError):
        return 504
    return 503


def _describe_without_traceback(error: Exception) -> str:
    """Returns what a client is told of an internal error. Clients must not see tracebacks of the operator's code."""
    cause = f"The server failed with {type(error).__name__}"
    if isinstance(error, RewardCodeError):
        cause = str(error).splitlines()[0]  # The first line names the reward, and the traceback follows it.
    return f"{cause.rstrip(':.')}. The server's log has the details."
