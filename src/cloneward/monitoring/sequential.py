"""A test that can be looked at after every image, for ever, with a bound on ever raising a false alarm.

It bets that an event has become more common than it may be for an honest client. A share of one unit of
wealth starts betting at each image, so that a thief who begins late still meets a stake. If the event's
chance, given the past, never passes the honest limit, the wealth is a supermartingale. By Ville's
inequality it then reaches 1 / alpha with a chance of at most alpha.
"""

import math
from dataclasses import dataclass

_HEAD_START = 8


def _unstaked(trials: int) -> float:
    """It falls so slowly that a million honest images only double the evidence needed."""
    return math.log(_HEAD_START) / math.log(_HEAD_START + trials)


@dataclass
class Bet:
    trials: int = 0
    wealth: float = 0.0
    """Of the shares that have started."""
    recent: int = 0
    """The trials since the bet last had nothing to show, and below, their events and the honest limit."""
    events: int = 0
    allowed: float = 0.0

    def update(self, event: bool, honest: float, thief: float) -> None:
        """`honest` and `thief` are the event's chances, and must be known before the trial."""
        stake = _unstaked(self.trials) - _unstaked(self.trials + 1)
        if self.wealth < stake:
            self.recent, self.events, self.allowed = 0, 0, 0.0
        self.wealth = (self.wealth + stake) * (thief / honest if event else (1 - thief) / (1 - honest))
        self.trials, self.recent = self.trials + 1, self.recent + 1
        self.events, self.allowed = self.events + event, self.allowed + honest
