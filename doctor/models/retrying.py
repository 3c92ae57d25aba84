"""Asks the Hub again after a passing fault, for a few seconds at most."""

import contextlib
import email.utils
import re
import time
from collections.abc import Callable

import httpx2

from doctor.web import NoReply, Reply

PATIENCE_SECONDS = 6.0  # for one try
TOTAL_SECONDS = 12.0  # enough for a second try after a stall
SHORTEST_TRY_SECONDS = 1.0
PAUSES_SECONDS = (0.5, 1.0, 2.0)
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


def with_retries(ask: Callable[[float], Reply]) -> Reply:
    """Gives the first outcome that will last, or else the latest. `ask` takes the seconds that it may wait."""
    deadline, pauses = time.monotonic() + TOTAL_SECONDS, iter(PAUSES_SECONDS)

    def waited(at_least: float) -> bool:
        pause = max(next(pauses, TOTAL_SECONDS), at_least)
        if time.monotonic() + pause + SHORTEST_TRY_SECONDS > deadline:
            return False
        time.sleep(pause)
        return True

    while True:
        try:
            reply = ask(min(PATIENCE_SECONDS, deadline - time.monotonic()))
        except NoReply as error:
            if not (error.may_pass and waited(0)):
                raise
        else:
            if not (reply.status in PASSING_STATUSES and waited(asked_wait(reply.headers))):
                return reply


def asked_wait(headers: httpx2.Headers) -> float:
    """Reads Retry-After, in seconds or as a date, or else the time at which a used-up RateLimit starts anew."""
    stated = headers.get("Retry-After", "").strip()
    if stated.isdecimal():
        return float(stated)
    with contextlib.suppress(ValueError, OverflowError):
        return max(email.utils.parsedate_to_datetime(stated).timestamp() - time.time(), 0)
    used_up = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(used_up[1]) if used_up else 0
