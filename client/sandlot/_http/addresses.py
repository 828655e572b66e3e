"""Which of a client's addresses a call tries first, and what keeps its meaning at another."""

import re
import time
from collections.abc import Sequence

import httpx

from sandlot._http.call import SANDBOXES, Call
from sandlot_shared.protocol.wire import ATTEMPT_HEADER, REGION_HEADER

_AVOIDED_S = 30.0
_LONGEST_AVOIDED_S = 600.0
_REGION_OF_PATH = re.compile(r"/v1/\w+/[a-z]{2}[a-z2-7]{16}([a-z0-9]+)")
_CREATES = (SANDBOXES, f"{SANDBOXES}/batch")
# Each region has its own names, id prefixes and lists of these.
_REGIONAL = re.compile(r"/v1/(sandboxes|snapshots|operations|events|volumes)\b")


class Address:
    def __init__(self, url: str) -> None:
        self.url, self.base = url, httpx.URL(url)
        self.region: str | None = None
        """Known once it has answered, if there are several regions."""
        self._avoided_until = 0.0

    @property
    def is_avoided(self) -> bool:
        return time.monotonic() < self._avoided_until

    def avoid(self, lost_s: float = 0) -> None:
        """Puts it last for a while, and for longer if it kept a call waiting in vain."""
        self._avoided_until = time.monotonic() + min(_AVOIDED_S + 10 * lost_s, _LONGEST_AVOIDED_S)


class Addresses:
    def __init__(self, urls: Sequence[str]) -> None:
        self.all = [Address(url) for url in urls]

    def in_order(self, path: str, tried: Sequence[str] = ()) -> list[Address]:
        """As given, but with those of an id's own region first, and those that failed last."""
        if len(self.all) == 1:
            return self.all
        found = _REGION_OF_PATH.match(path)
        return sorted(
            self.all,
            key=lambda each: (
                tried.count(each.url),
                each.is_avoided,
                bool(found and each.region != found[1]),
            ),
        )

    def headers_for(self, call: Call, address: Address) -> dict[str, str]:
        headers, meant = {}, address
        if call.method == "POST" and call.path in _CREATES:
            headers[ATTEMPT_HEADER] = str(len(call.sent_to) + 1)
        if _REGIONAL.match(call.path):
            meant = address if call.query.get("regions") else self.all[0]
        elif call.method == "POST" and call.sent_to:
            # Only the region that may have acted on it knows its idempotency key.
            meant = next(each for each in self.all if each.url == call.sent_to[0])
        if meant is not address:
            headers[REGION_HEADER] = meant.region or str(meant.base)
        return headers
