"""Making requests to the Hub. A transient failure is retried, and any other becomes an `InputError`."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import parse_ratelimit_headers

from ..errors import InputError, first_line, one_line

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)

# By name, since the client's versions use different HTTP libraries.
_TRANSIENT_ERRORS = {"TimeoutException", "NetworkError", "RemoteProtocolError", "ConnectionError", "TimeoutError"}
_RETRIES = 5
_LONGEST_WAIT = 600


def ask_hub(repo_id: str, request: Callable[[], Result], retry: int = 0) -> Result:
    try:
        return request()
    except Exception as error:  # The client's network errors share no base class with its others.
        response: Any = getattr(error, "response", None)
        status = getattr(response, "status_code", None)
        is_transient = status in _TRANSIENT_STATUSES or _is_of_the_network(error)
        wait = _wait(getattr(response, "headers", {}), retry)
        if not is_transient or retry == _RETRIES or wait > _LONGEST_WAIT:
            reason = getattr(error, "server_message", None) or one_line(error)
            hint = " Check that your token may write there." if status in (401, 403) else ""
            raise InputError(f"Cannot push to {repo_id}: {reason.rstrip('.')}.{hint}") from error
        problem = f"answered with status {status}" if status else f"could not be reached ({first_line(error)})"
    logger.warning("The Hub %s. Trying again in %d s.", problem, wait)
    time.sleep(wait)
    return ask_hub(repo_id, request, retry + 1)


def _is_of_the_network(error: BaseException | None) -> bool:
    """Whether an error, or its cause, is a network failure. Offline mode raises a similar error, which is permanent."""
    if error is None or isinstance(error, OfflineModeIsEnabled):
        return False
    return any(kind.__name__ in _TRANSIENT_ERRORS for kind in type(error).__mro__) or _is_of_the_network(
        error.__cause__
    )


def _wait(headers: Any, retry: int) -> int:
    """Return the seconds to wait before a retry: what the Hub asks for, or else twice as long each time."""
    if (asked := headers.get("Retry-After", "")).isdecimal():
        return int(asked)
    return limit.reset_in_seconds if (limit := parse_ratelimit_headers(headers)) and not limit.remaining else 2**retry
