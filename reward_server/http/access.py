"""Access control: which requests need a key, and which web pages may call the server."""

import base64
import hmac
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from capcritic.common.hosts import is_loopback
from capcritic.reward_server.http.limits import HttpError

Headers = Mapping[bytes, bytes]

# These paths need no key.
PUBLIC_PATHS = frozenset(["/", "/healthz", "/readyz", "/docs", "/openapi.json"])
# The scripts and styles of the /docs page are under this path, and need no key either.
DOCS_FILES_PATH = "/docs-files"


@dataclass(frozen=True)
class Access:
    """The rules for who may use the server."""

    on_loopback: bool
    """Whether the server listens only on a loopback address."""
    api_key: str | None = field(repr=False)
    """The key that requests must carry, if there is one."""
    admin_key: str | None = field(repr=False)
    """The only key that may create and delete sets, if there is one.

    The admin key also allows everything that the API key allows.
    """

    def authorize(self, headers: Headers, modifies_sets: bool) -> None:
        """Raises a 401 or 403 error unless a request with these headers is allowed."""
        request_key = _extract_key(headers)
        if self.admin_key and hmac.compare_digest(request_key, self.admin_key.encode()):
            return
        if self.api_key and not hmac.compare_digest(request_key, self.api_key.encode()):
            raise HttpError(401, "Send the server's CAPCRITIC_API_KEY as the header `Authorization: Bearer KEY`.")
        if self.admin_key and modifies_sets:
            raise HttpError(403, "Creating and deleting reference sets needs the server's CAPCRITIC_ADMIN_KEY.")
        if not self.api_key and b"origin" in headers and not self._is_same_origin(headers):
            raise HttpError(403, "A server with no API key does not answer other sites' web pages.")

    def _is_same_origin(self, headers: Headers) -> bool:
        """Returns whether a browser's request comes from one of this server's own pages.

        Any site can make a browser post to loopback. By pointing its own host name at loopback (DNS rebinding), it can
        even make Origin and Host agree. So a server on loopback also requires the origin to be a loopback name.
        """
        try:
            origin = urlsplit(headers[b"origin"].decode())
            if origin.netloc.encode() != headers.get(b"host"):
                return False
            return not self.on_loopback or is_loopback(origin.hostname or "")
        except ValueError:
            return False


def _extract_key(headers: Headers) -> bytes:
    """Returns the key in the Authorization header, or an empty string if there is none."""
    scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials.strip()
    # OpenRLHF cannot set headers, but a password in its URL arrives as Basic authentication.
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            _, _, password = base64.b64decode(credentials).partition(b":")
            return password
    return b""
