"""What every request goes through: access, a bounded body, a deadline, and one form of error."""

import asyncio
import base64
import hmac
import logging
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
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
        if not self.api_key and "origin" in headers and not self._is_own_page(headers):
            raise Refusal(403, "A server with no API key does not answer other sites' web pages.")

    def _is_own_page(self, headers: Headers) -> bool:
        """Any page can make a browser post to loopback, even under its own name if it points that at loopback."""
        with suppress(ValueError):
            page = urlsplit(headers["origin"])
            return page.netloc == headers.get("host") and (not self.on_loopback or is_loopback(page.hostname or ""))
        return False


def _key_in(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode("latin-1")
    if scheme.lower() == "basic":  # OpenRLHF sends no headers, but a URL can hold a password.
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
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics, deadline_seconds: float) -> None:
        self._app, self._access, self._metrics, self._deadline_seconds = app, access, metrics, deadline_seconds
        self._small_bodies = Budget("requests", 128 * limits.MIB)
        self._large_bodies = Budget("large uploads", 384 * limits.MIB)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), None

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        with self._metrics.in_progress.track_inprogress():
            try:
                await self._admit(Request(scope, receive), noting_status)
            except ClientDisconnect:
                status = _CLIENT_LEFT
            except Exception as error:
                if status is None:
                    await _response_to(error)(scope, receive, noting_status)
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.count_request(route, status or _CLIENT_LEFT, time.perf_counter() - started)
        return None

    async def _admit(self, request: Request, send: Send) -> None:
        path = request.scope["path"]
        if path in OPEN_PATHS or path.startswith(f"{DOCS_FILES}/"):
            return await self._app(request.scope, request.receive, send)
        changes_sets = path.startswith(SETS) and request.method != "GET"
        self._access.require(request.headers, changes_sets)
        seconds = max(self._deadline_seconds, limits.SET_SECONDS) if changes_sets else self._deadline_seconds
        deadline = Deadline(seconds)
        try:
            with deadline.applied(), ExitStack() as held:
                async with asyncio.timeout(seconds + _GRACE_SECONDS):
                    if request.method == "POST":
                        request.state.body = await self._read(request, held)
                    return await self._app(request.scope, request.receive, send)
        except TimeoutError:
            raise deadline.error() from None

    async def _read(self, request: Request, held: ExitStack) -> bytes:
        """Its size is charged as it arrives, so a client that only announces a body takes no one's room."""
        limit = _LARGE_BODIES.get(request.scope["path"], limits.SCORE_BODY_BYTES)
        budget = self._small_bodies if limit == limits.SCORE_BODY_BYTES else self._large_bodies
        too_large = f"The body is over this route's limit of {limit // limits.MIB} MiB."
        if int(request.headers.get("content-length", 0)) > limit:
            raise Refusal(413, too_large)
        body = bytearray()
        budget.take(_BYTES_PER_REQUEST)
        charged = _BYTES_PER_REQUEST
        held.callback(lambda: budget.give_back(charged))
        async for chunk in request.stream():
            if len(body) + len(chunk) > limit:
                raise Refusal(413, too_large)
            budget.take(len(chunk))
            charged += len(chunk)
            body += chunk
        return bytes(body)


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
