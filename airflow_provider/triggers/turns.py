"""Ration the routine writes to Airflow's database, so that they do not grow with the number of jobs."""

from weakref import WeakKeyDictionary

TURNS_PER_SECOND = 1.0
MOST_TURNS_AT_ONCE = 100


class Turns:
    """First come, first served. Times are in seconds."""

    def __init__(self) -> None:
        self._last = -float("inf")
        self._promised: WeakKeyDictionary[object, float] = WeakKeyDictionary()

    def take(self, taker: object, now: float) -> bool:
        """Whoever is refused keeps a place in the line, and should ask again later."""
        if taker not in self._promised:
            saved_up = (MOST_TURNS_AT_ONCE - 1) / TURNS_PER_SECOND
            self._promised[taker] = self._last = max(self._last + 1 / TURNS_PER_SECOND, now - saved_up)
        if self._promised[taker] > now:
            return False
        del self._promised[taker]
        return True
