"""Bounds the requests that are under way, in number and in bytes. Only the event loop uses it."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from qdiff.server import limits
from qdiff.server.errors import Refusal

Claim = Callable[[int, int], None]  # More places, and more bytes.


class Admission:
    def __init__(self, most_places: int) -> None:
        self.most_places, self.places, self.bytes = most_places, 0, 0
        self.large_body = asyncio.Lock()

    @contextmanager
    def request(self) -> Iterator[Claim]:
        """A request starts with one place. All that it claims is given back when it ends."""
        own_places = own_bytes = 0

        def claim(places: int, size: int) -> None:
            nonlocal own_places, own_bytes
            if own_places + places > self.most_places:  # Trying again would not help.
                raise Refusal(
                    f"the request has more choices than the queue's {self.most_places} places. "
                    "Send fewer at once, or raise --queue."
                )
            if self.places + places > self.most_places or self.bytes + size > limits.HELD_BYTES:
                raise Refusal("the queue is full. Try again later.", 503, code="overloaded")
            self.places, own_places = self.places + places, own_places + places
            self.bytes, own_bytes = self.bytes + size, own_bytes + size

        try:
            claim(1, 0)
            yield claim
        finally:
            self.places, self.bytes = self.places - own_places, self.bytes - own_bytes
