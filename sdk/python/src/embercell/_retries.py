"""Whether a call that failed is tried again, and after how long."""

import random

from ._call import Call
from ._errors import UNEXPECTED_RESPONSE, APIError, TransportError

_FIRST_DELAY_SECONDS = 0.25
_LONGEST_DELAY_SECONDS = 8
# The server asks for more only when storage is full, which waiting seldom mends.
_LONGEST_RETRY_AFTER_SECONDS = 30


class Retries:
    """The retries that one call has left."""

    def __init__(self, call: Call, most: int) -> None:
        self._is_repeatable = call.repeatable or call.method == "GET"
        self._most = most
        self._used = 0
        self.may_have_arrived = False

    def renew(self) -> None:
        """For a stream that has made progress."""
        self._used = 0

    def delay_after(self, error: APIError | TransportError, server_is_known: bool) -> float | None:
        """None if it is not to be tried again."""
        self.may_have_arrived |= _may_have_arrived(error)
        asked = 0
        if isinstance(error, TransportError):
            error.may_have_arrived = self.may_have_arrived
            # An address that has never answered is more likely wrong than restarting.
            may_pass = server_is_known or self.may_have_arrived
        else:
            asked = error.retry_after_seconds or 0
            may_pass = _is_passing(error) and asked <= _LONGEST_RETRY_AFTER_SECONDS
        if not may_pass or self._used >= self._most or (self.may_have_arrived and not self._is_repeatable):
            return None
        backoff = min(_FIRST_DELAY_SECONDS * 2.0 ** min(self._used, 16), _LONGEST_DELAY_SECONDS)
        self._used += 1
        # At random, so that callers who were refused together do not come back together.
        return asked + backoff * random.uniform(0.5, 1)


def _is_passing(error: APIError) -> bool:
    return error.status in (429, 503) or (error.status in (502, 504) and error.code == UNEXPECTED_RESPONSE)


def _may_have_arrived(error: APIError | TransportError) -> bool:
    if isinstance(error, TransportError):
        return error.may_have_arrived
    # `shutting_down` can interrupt a call that has had its effect.
    return error.status >= 500 and error.code != "too_many_connections"
