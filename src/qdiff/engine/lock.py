"""The lock that threads take turns at, one step each."""

import threading


class FairLock:
    """A thread that lets go cannot take it again ahead of one that waits, as it can a `Lock`."""

    def __init__(self) -> None:
        self._held, self._next = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._next:
            self._held.acquire()

    def __exit__(self, *error: object) -> None:
        self._held.release()
