"""What steps have lately taken on this machine, by their rows. No token ever depends on it."""

from collections import deque

SAMPLES = 4  # The least of these counts, since noise only adds.
PERIOD = 128  # Steps. A size that goes unused for so long is forgotten, and may be tried again.
# Before they are measured, what any further rows and what each of them add to a step of one. CUDA's
# kernels for one row are much quicker than those for two.
ROW_SHARES, CUDA_ROW_SHARES = (0.0, 0.15), (0.75, 0.06)


class Costs:
    def __init__(self, device: str) -> None:
        # Steps of a size that say little of it. A GPU plans in one, and records in the next.
        self._first_uses = 1 if device == "cpu" else 2
        self._leap, self._slope = CUDA_ROW_SHARES if device == "cuda" else ROW_SHARES
        self.measured: dict[int, float] = {}  # Seconds, once a size is past its first uses.
        self._samples: dict[int, deque[float]] = {}
        self._used: set[int] = set()
        self._steps = 0

    def note(self, rows: int, seconds: float) -> None:
        samples = self._samples.setdefault(rows, deque(maxlen=SAMPLES))
        samples.append(seconds)
        if len(samples) > self._first_uses:
            self.measured[rows] = min(samples)
        self._used.add(rows)
        self._steps += 1
        if not self._steps % PERIOD:
            for old in self._samples.keys() - self._used:
                del self._samples[old]
                self.measured.pop(old, None)
            self._used.clear()

    def of(self, rows: int) -> float:
        """Seconds, scaled from the nearest size that was measured. There must be one."""
        if rows in self.measured:
            return self.measured[rows]
        near = min(self.measured, key=lambda size: max(size / rows, rows / size))
        return self.measured[near] * self._expected(rows) / self._expected(near)

    def _expected(self, rows: int) -> float:
        return 1 + self._leap * (rows > 1) + self._slope * (rows - 1)
