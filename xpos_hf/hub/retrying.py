"""Requests to the Hub: a passing failure is tried again, and any other becomes a message."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from huggingface_hub.utils import parse_ratelimit_headers

from ..errors import InputError, one_line

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_PASSING = (429, 500, 502, 503, 504)
_RETRIES, _LONGEST_WAIT = 5, 600


def ask_hub(repo_id: str, request: Callable[[], Result], retry: int = 0) -> Result:
    try:
        return request()
    except Exception as error:  # The client's network errors share no base class with its others.
        response: Any = getattr(error, "response", None)
        status = getattr(response, "status_code", None)
        if status not in _PASSING or retry == _RETRIES or (wait := _wait(response.headers, retry)) > _LONGEST_WAIT:
            reason = getattr(error, "server_message", None) or one_line(error)
            hint = " Check that your token may write there." if status in (401, 403) else ""
            raise InputError(f"Cannot push to {repo_id}: {reason.rstrip('.')}.{hint}") from error
    logger.warning("The Hub answered with status %d. Trying again in %d s.", status, wait)
    time.sleep(wait)
    return ask_hub(repo_id, request, retry + 1)


def _wait(headers: Any, retry: int) -> int:
    """The seconds that the Hub asks for, or else twice as many each time."""
    if (asked := headers.get("Retry-After", "")).isdecimal():
        return int(asked)
    return limit.reset_in_seconds if (limit := parse_ratelimit_headers(headers)) and not limit.remaining else 2**retry
