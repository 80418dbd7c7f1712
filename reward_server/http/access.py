"""Who may call what."""

import base64
import hmac
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from capcritic.common.hosts import is_loopback
from capcritic.reward_server.http.limits import Refusal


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
