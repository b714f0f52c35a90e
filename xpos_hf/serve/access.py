"""Access control: the server accepts programs on this machine or, if it has an API key, whoever sends that key."""

import hmac
import ipaddress
import logging
import secrets
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from .refusals import Refusal

logger = logging.getLogger(__name__)

# No web site can have these. Containers reach their host by the last.
_LOCAL_NAMES = ("localhost", "host.docker.internal")


def key_for(address: str, given: str | None) -> str | None:
    """Return the API key to require. If other machines can reach the server and none is given, one is generated."""
    if given or ipaddress.ip_address(address).is_loopback:
        return given or None
    key = secrets.token_urlsafe(24)
    logger.warning("Other machines can reach this server, so clients must send the API key %s (see --api-key).", key)
    return key


def check_access(headers: Mapping[str, str], path: str, api_key: str | None, own_name: str) -> None:
    if api_key is None:
        _refuse_web_pages(headers, own_name)
    elif path != "/health":
        kind, _, key = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(key.strip().encode("latin-1"), api_key.encode())
        if kind.lower() != "bearer" or not is_right:
            raise Refusal("The API key is wrong or missing. Send it as `Authorization: Bearer KEY`.", status=401)


def _refuse_web_pages(headers: Mapping[str, str], own_name: str) -> None:
    """Refuse requests from web pages.

    Any page can make a browser post to loopback, and a page whose host name resolves there can also read the answer.
    """
    host = headers.get("host", "localhost").lower()
    origin = headers.get("origin", "").lower()
    remedy = "To allow that, start the server with --api-key."
    if not _is_local(host, own_name):
        raise Refusal(f"This request has a Host header that is not a local name. {remedy}", status=403)
    if origin.startswith(("http:", "https:", "null")) and origin != f"http://{host}":
        raise Refusal(f"This request comes from a web page, as its Origin header shows. {remedy}", status=403)


def _is_local(host: str, own_name: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        if name in (*_LOCAL_NAMES, own_name.lower()):
            return True
        address = ipaddress.ip_address(name)
        return address.is_loopback or address.is_unspecified
    return False
