"""Something scarce, such as places in the queue, of which no one caller can take all."""

from collections import Counter
from collections.abc import Hashable

from cloneward.serving.errors import RequestError


class Shares:
    """Anyone may use what is free. Once it is all taken, a caller below an equal share may still get that."""

    def __init__(self, capacity: int, when_full: str) -> None:
        self._capacity, self._when_full = capacity, when_full
        self._held: Counter[Hashable] = Counter()
        self.total = 0

    def take(self, caller: Hashable, amount: int) -> None:
        if self.total + amount > self._capacity:
            share = self._capacity / (len(self._held) + (caller not in self._held))
            is_greedy = caller in self._held and self._held[caller] + amount > share
            if is_greedy or self.total + amount > 2 * self._capacity:
                raise RequestError(f"{self._when_full} Try again shortly.", 503, {"Retry-After": "1"})
        self._held[caller] += amount
        self.total += amount

    def give_back(self, caller: Hashable, amount: int) -> None:
        self._held[caller] -= amount
        self.total -= amount
        if not self._held[caller]:
            del self._held[caller]
