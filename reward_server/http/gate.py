"""What every request goes through: access, a bounded body, a deadline, and one form of error."""

import asyncio
import base64
import hmac
import logging
import time
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from capcritic.common.deadline import Deadline
from capcritic.common.errors import CapcriticError, DataError, DeadlineError, OwnCodeError, RequestError, SettingError
from capcritic.common.hosts import is_loopback
from capcritic.reward_server.http import limits
from capcritic.reward_server.http.bodies import SETS
from capcritic.reward_server.http.lanes import Budget
from capcritic.reward_server.http.limits import Refusal
from capcritic.reward_server.http.metrics import Metrics

Headers = Mapping[bytes, bytes]


@dataclass(frozen=True)
class Access:
    on_loopback: bool
    api_key: str | None = field(repr=False)
    admin_key: str | None = field(repr=False)
    """If there is one, only it creates and deletes sets. It does all that the other does, too."""

    def require(self, headers: Headers, changes_sets: bool) -> None:
        offered = _key_in(headers)
        if self.admin_key and hmac.compare_digest(offered, self.admin_key.encode()):
            return
        if self.api_key and not hmac.compare_digest(offered, self.api_key.encode()):
            raise Refusal(401, "Send the server's CAPCRITIC_API_KEY as the header `Authorization: Bearer KEY`.")
        if self.admin_key and changes_sets:
            raise Refusal(403, "Creating and deleting reference sets needs the server's CAPCRITIC_ADMIN_KEY.")
        if not self.api_key and b"origin" in headers and not self._is_own_page(headers):
            raise Refusal(403, "A server with no API key does not answer other sites' web pages.")

    def _is_own_page(self, headers: Headers) -> bool:
        """Any page can make a browser post to loopback, even under its own name if it points that at loopback."""
        with suppress(ValueError):
            page = urlsplit(headers[b"origin"].decode())
            return page.netloc.encode() == headers.get(b"host") and (
                not self.on_loopback or is_loopback(page.hostname or "")
            )
        return False


def _key_in(headers: Headers) -> bytes:
    scheme, _, value = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        return value.strip()
    if scheme.lower() == b"basic":  # OpenRLHF sends no headers, but a URL can hold a password.
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return b""


OPEN_PATHS = frozenset(["/", "/healthz", "/readyz", "/docs", "/openapi.json"])
DOCS_FILES = "/docs-files"
_LARGE_BODIES = {SETS: limits.SET_BODY_BYTES, "/v1/evaluate": limits.EVALUATE_BODY_BYTES}
# Charged to each request whatever its body, which bounds their number too.
_BYTES_PER_REQUEST = 64 * 1024
# Lets work that watches the deadline fail first, since it can say what it was waiting for.
_GRACE_SECONDS = 0.25
_CLIENT_LEFT = 499


class Gate:
    def __init__(self, access: Access, metrics: Metrics, deadline_seconds: float) -> None:
        self._access, self._metrics, self._deadline_seconds = access, metrics, deadline_seconds
        self._small_bodies = Budget("requests", 128 * limits.MIB)
        self._large_bodies = Budget("large uploads", 384 * limits.MIB)

    def before(self, app: ASGIApp, route: str = "other") -> ASGIApp:
        """The app finds a POST's body in its scope, as `body`. `route` is for metrics, unless the app finds one."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            started, status = time.perf_counter(), None

            def noting_status(message: Message) -> Awaitable[None]:
                nonlocal status
                status = message.get("status", status)
                return send(message)

            self._metrics.in_progress.inc()
            try:
                await self._admit(app, scope, receive, noting_status)
            except ClientDisconnect:
                status = _CLIENT_LEFT
            except Exception as error:
                if status is None:
                    await _response_to(error)(scope, receive, noting_status)
            finally:
                self._metrics.in_progress.dec()
            found = getattr(scope.get("route"), "path", route)
            return self._metrics.count_request(found, status or _CLIENT_LEFT, time.perf_counter() - started)

        return guarded

    async def _admit(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        path, method = scope["path"], scope["method"]
        if path in OPEN_PATHS or path.startswith(f"{DOCS_FILES}/"):
            return await app(scope, receive, send)
        changes_sets = path.startswith(SETS) and method != "GET"
        self._access.require(headers := dict(reversed(scope["headers"])), changes_sets)
        seconds = max(self._deadline_seconds, limits.SET_SECONDS) if changes_sets else self._deadline_seconds
        limit = _LARGE_BODIES.get(path, limits.SCORE_BODY_BYTES)
        body = _Body(self._small_bodies if limit == limits.SCORE_BODY_BYTES else self._large_bodies, limit)
        deadline = Deadline(seconds)
        try:
            with deadline.applied():
                async with asyncio.timeout(seconds + _GRACE_SECONDS):
                    if method == "POST":
                        scope["body"] = await body.read(receive, int(headers.get(b"content-length", 0)))
                    return await app(scope, receive, send)
        except TimeoutError:
            raise deadline.error() from None
        finally:
            body.release()


class _Body:
    """Its size is charged as it arrives, so a client that only announces a body takes no one's room."""

    def __init__(self, budget: Budget, limit: int) -> None:
        self._budget, self._limit, self._charged = budget, limit, 0

    async def read(self, receive: Receive, announced: int) -> bytes:
        content, is_unfinished = bytearray(), True
        self._charge(_BYTES_PER_REQUEST, announced)
        while is_unfinished:
            if (message := await receive())["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk, is_unfinished = message.get("body", b""), message.get("more_body", False)
            self._charge(len(chunk), len(content) + len(chunk))
            content += chunk
        return bytes(content)

    def release(self) -> None:
        self._budget.give_back(self._charged)

    def _charge(self, amount: int, size: int) -> None:
        if size > self._limit:
            raise Refusal(413, f"The body is over this route's limit of {self._limit // limits.MIB} MiB.")
        self._budget.take(amount)
        self._charged += amount


def _response_to(error: Exception) -> JSONResponse:
    message = str(error)
    if isinstance(error, Refusal):
        status = error.status
    elif isinstance(error, RequestError | DataError | SettingError):
        status = 422
    elif isinstance(error, CapcriticError) and not isinstance(error, OwnCodeError):
        status = 504 if isinstance(error, DeadlineError) else 503
    else:
        logging.getLogger("uvicorn.error").error("A request failed.", exc_info=error)
        # The operator's traceback is not for clients.
        is_own = isinstance(error, OwnCodeError)
        cause = message.splitlines()[0] if is_own else f"The server failed with {type(error).__name__}"
        status, message = 500, f"{cause.rstrip(':.')}. The server's log has the details."
    headers = {"Retry-After": "1"} if status in (429, 503, 504) else {}
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse({"detail": message}, status, headers)
