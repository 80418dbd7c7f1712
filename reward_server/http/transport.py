"""The client's HTTP transport. It retries transient failures with exponential backoff, within a deadline."""

import json
import random
import time
from typing import NamedTuple

import httpx

from capcritic.common.deadline import Deadline
from capcritic.common.errors import DeadlineError, RequestError, RewardError, SettingError
from capcritic.common.hosts import is_loopback

_RETRYABLE_STATUSES = (429, 502, 503, 504)
_CONNECT_TIMEOUT_SECONDS = 5
# A deadline may be infinite, but a socket's timeout may not.
_MAX_TIMEOUT_SECONDS = 24 * 3600
_INITIAL_BACKOFF_SECONDS = 0.2
_MAX_BACKOFF_SECONDS = 3
# This keeps the exponent from overflowing when the number of retries is unlimited.
_MAX_BACKOFF_DOUBLINGS = 8


class _Response(NamedTuple):
    """An HTTP response whose body has been read to the end."""

    status: int
    headers: httpx.Headers
    content: bytes


class Transport:
    """Sends requests to one reward service. Several threads may share it."""

    def __init__(self, url: str, deadline_seconds: float, retries: int | None) -> None:
        """Creates the transport.

        The deadline covers a call with all its retries. If `retries` is None, only the deadline limits the retries.
        """
        parsed_url = _parse_service_url(url)
        if not deadline_seconds > 0 or (retries is not None and retries < 0):
            raise SettingError("A deadline must be above 0 seconds, and retries 0 or more.")

        self.url = str(parsed_url).rstrip("/")
        self._deadline_seconds = deadline_seconds
        self._retries = retries
        # For a loopback address, any proxy in the environment is ignored, since a proxy could not reach this machine's
        # loopback.
        self._http = httpx.Client(base_url=self.url, trust_env=not is_loopback(parsed_url.host))

    def call(
        self, method: str, path: str, key: str | None, body: bytes = b"", min_deadline_seconds: float = 0
    ) -> bytes:
        """Sends a request until it succeeds, and returns the body of the response.

        Raises `RequestError` if the request is at fault, `DeadlineError` if the time runs out, and `RewardError` for
        any other failure. `min_deadline_seconds` extends the deadline for a call that is known to be slow.
        """
        headers = {"Content-Type": "application/json"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        seconds = max(self._deadline_seconds, min_deadline_seconds)
        deadline = Deadline(seconds)

        last_failure = "no answer"
        retries_done = 0
        while True:
            delay = _backoff_seconds(retries_done)
            try:
                response = self._send(method, path, headers, body, deadline)
            except (httpx.TimeoutException, DeadlineError):
                pass  # An earlier attempt's failure, if there was one, says more than a timeout does.
            except httpx.HTTPError as error:
                last_failure = f"{type(error).__name__}: {error}"
            else:
                if httpx.codes.is_success(response.status):
                    return response.content
                last_failure = f"{response.status}: {_error_detail(response.content)}"
                if response.status not in _RETRYABLE_STATUSES:
                    error_type = RequestError if httpx.codes.is_client_error(response.status) else RewardError
                    raise error_type(f"The reward service at {self.url} answered {last_failure}")
                delay = max(delay, _retry_after_seconds(response.headers))

            if delay >= deadline.seconds_left:
                raise DeadlineError(
                    f"The reward service at {self.url} failed for {seconds:g} seconds ({last_failure})."
                )
            if retries_done == self._retries:
                how_often = f" {retries_done + 1} times" if retries_done else ""
                raise RewardError(f"The reward service at {self.url} failed{how_often} ({last_failure}).")
            time.sleep(delay)
            retries_done += 1

    def close(self) -> None:
        """Closes the open connections."""
        self._http.close()

    def _send(self, method: str, path: str, headers: dict[str, str], body: bytes, deadline: Deadline) -> _Response:
        """Sends the request once, and reads the whole response before the deadline."""
        seconds = min(deadline.seconds_left, _MAX_TIMEOUT_SECONDS)
        timeout = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_TIMEOUT_SECONDS))
        with self._http.stream(method, path, headers=headers, content=body, timeout=timeout) as response:
            content = bytearray()
            for chunk in response.iter_bytes():
                # httpx's timeout applies to each read separately, so it would never stop a response that trickles in.
                if not deadline.seconds_left:
                    raise deadline.error()
                content += chunk
            return _Response(response.status_code, response.headers, bytes(content))


def _parse_service_url(url: str) -> httpx.URL:
    requirement = "The service's URL must look like http://127.0.0.1:8000, with no password or query."
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        raise SettingError(requirement) from None
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.userinfo or parsed.query:
        raise SettingError(requirement)
    return parsed


def _backoff_seconds(retries_done: int) -> float:
    """Returns the delay before the next retry. It has random jitter, so that clients do not all retry at once."""
    doublings = min(retries_done, _MAX_BACKOFF_DOUBLINGS)
    delay = min(_INITIAL_BACKOFF_SECONDS * 2**doublings, _MAX_BACKOFF_SECONDS)
    return delay * random.uniform(1, 1.5)


def _retry_after_seconds(headers: httpx.Headers) -> int:
    """Returns the delay that the Retry-After header asks for, or 0 if there is no such header with a number."""
    try:
        return int(headers["Retry-After"])
    except (KeyError, ValueError):
        return 0


def _error_detail(content: bytes) -> str:
    """Returns the `detail` of an error response, or the start of a body that has none, such as a proxy's error page."""
    try:
        return str(json.loads(content)["detail"])
    except (ValueError, KeyError, TypeError):
        return content[:200].decode(errors="replace")
