"""Calling the service: each call ends by its deadline, and is repeated only for failures that may pass."""

import itertools
import json
import random
import time
from contextlib import suppress

import httpx

from capcritic.common.deadline import Deadline
from capcritic.common.errors import DeadlineError, RequestError, RewardError, SettingError
from capcritic.common.hosts import is_loopback

_PASSING = (429, 502, 503, 504)
_CONNECT_SECONDS = 5
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 3


class Transport:
    def __init__(self, url: str, deadline_seconds: float, retries: int | None) -> None:
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host or parsed.userinfo or parsed.query:
            raise SettingError("The service's URL must look like http://127.0.0.1:8000, with no password or query.")
        if not deadline_seconds > 0 or (retries or 0) < 0:
            raise SettingError("A deadline must be above 0 seconds, and retries 0 or more.")
        self.url, self._deadline_seconds, self._retries = str(parsed).rstrip("/"), deadline_seconds, retries
        # A proxy from the environment could not reach this machine's loopback.
        self._http = httpx.Client(base_url=self.url, trust_env=not is_loopback(parsed.host))

    def call(self, method: str, path: str, key: str | None, body: bytes = b"", least_seconds: float = 0) -> bytes:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        seconds = max(self._deadline_seconds, least_seconds)
        deadline, failure = Deadline(seconds), "no answer"
        for attempt in itertools.count():
            # Random, so that many clients do not all come back at once.
            pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(attempt, 8), _LONGEST_PAUSE_SECONDS) * random.uniform(1, 1.5)
            try:
                response, content = self._send(method, path, headers, body, deadline)
            except (httpx.TimeoutException, DeadlineError):
                failure = failure if attempt else "no answer"
            except httpx.HTTPError as error:
                failure = f"{type(error).__name__}: {error}"
            else:
                if response.is_success:
                    return content
                failure = f"{response.status_code}: {_detail(content)}"
                if response.status_code not in _PASSING:
                    kind = RequestError if response.is_client_error else RewardError
                    raise kind(f"The reward service at {self.url} answered {failure}")
                with suppress(KeyError, ValueError):
                    pause = max(pause, int(response.headers["Retry-After"]))
            if pause >= deadline.seconds_left:
                raise DeadlineError(f"The reward service at {self.url} failed for {seconds:g} seconds ({failure}).")
            if attempt == self._retries:
                break
            time.sleep(pause)
        times = f" {attempt + 1} times" if attempt else ""
        raise RewardError(f"The reward service at {self.url} failed{times} ({failure}).")

    def close(self) -> None:
        self._http.close()

    def _send(
        self, method: str, path: str, headers: dict[str, str], body: bytes, deadline: Deadline
    ) -> tuple[httpx.Response, bytes]:
        left = min(deadline.seconds_left, 24 * 3600)
        timeout = httpx.Timeout(left, connect=min(left, _CONNECT_SECONDS))
        with self._http.stream(method, path, headers=headers, content=body, timeout=timeout) as response:
            content = bytearray()
            for chunk in response.iter_bytes():  # httpx's timeout is for each read, so a trickle would never end.
                if not deadline.seconds_left:
                    raise deadline.error()
                content += chunk
            return response, bytes(content)


def _detail(content: bytes) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(content)["detail"])
    return content[:200].decode(errors="replace")
