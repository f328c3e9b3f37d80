"""A histogram of seconds that costs one bisection to feed, and needs no metrics library until it is read."""

import bisect

BOUNDS_S = tuple(0.0001 * 4**power for power in range(13))


class Tally:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)
        self.total_s = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BOUNDS_S, seconds)] += 1
        self.total_s += seconds
