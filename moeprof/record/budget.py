"""The time that recording may take from the server, and what it has taken."""

import time
from math import exp

#: The first minute of steps may cost this many times `overhead_percent`, so that it has phases.
FIRST_MINUTE_FACTOR = 3.2
#: Later ones earn a little less than `overhead_percent`, since a sample is paid for afterwards.
LATER_FACTOR = 0.8
#: The first sample of a batch size may overdraw the account. In the first minute that is an advance
#: on this many times `overhead_percent`. Later it comes out of the part that isn't earned, up to
#: two minutes' allowance.
FIRST_MINUTE_LIMIT, OVERDRAFT_FACTOR, OVERDRAFT_MINUTES = 4.8, 0.15, 2
#: Samples earn this much even where timing each step takes all of the budget.
LEAST_FACTOR = 0.25
#: Launching a sample and building a twin delay the server while the device waits for the host.
#: At other times this share of them is charged, which bounds the processor time that they may use.
LEAST_HOST_WEIGHT = 0.25
_MINUTE_MS = 60_000
_RECENT_MS = 2000


class Budget:
    """An account in milliseconds. Steps pay into it, and all of moeprof's work is taken from it.

    It starts with a minute's allowance and never holds more, so that no long burst is possible.
    """

    def __init__(self, overhead_percent: float) -> None:
        self.share = overhead_percent / 100
        self._most_ms = self.share * _MINUTE_MS
        self._served_ms = 0.0
        #: What timing took beyond the income of its own steps. Later steps pay it off.
        self._unpaid_ms = 0.0
        #: The share of recent time in which the device waited for the host.
        self.paced_share = 1.0
        # One thread writes each of these, so that no update is lost.
        self._earned_ms = self._most_ms
        self.spent_in_steps_ms = 0.0
        self.spent_in_background_ms = 0.0

    @property
    def credit_ms(self) -> float:
        return self._earned_ms - self.spent_in_steps_ms - self.spent_in_background_ms

    @property
    def host_weight(self) -> float:
        """What a millisecond of that work is charged as."""
        return max(self.paced_share, LEAST_HOST_WEIGHT)

    def earn(self, steps_ms: float, marks_ms: float, paced_ms: float) -> None:
        """Steps have run, `paced_ms` of them at the host's pace. Timing them took `marks_ms`."""
        recent_ms = min(self._served_ms, _RECENT_MS)
        if recent_ms + steps_ms > 0:
            self.paced_share = (self.paced_share * recent_ms + paced_ms) / (recent_ms + steps_ms)
        factor = FIRST_MINUTE_FACTOR if self._served_ms < _MINUTE_MS else LATER_FACTOR
        self._served_ms += steps_ms
        allowed_ms = self.share * steps_ms
        left_ms = factor * allowed_ms - marks_ms - self._unpaid_ms
        income_ms = max(left_ms, LEAST_FACTOR * allowed_ms)
        self._unpaid_ms = min(income_ms - left_ms, self._most_ms)
        self._earned_ms += min(income_ms, self._most_ms - self.credit_ms)

    def appetite(self, samples: int) -> float:
        """From 0 to 1: how freely to sample a batch size that already has this many samples.

        The more it has, the more savings it must leave for the others. The appetite falls
        smoothly, so that ranks whose accounts differ a little still choose the same steps.
        """
        credit_ms = self.credit_ms
        if not samples:
            return float(credit_ms + self._overdraft_ms() > 0)
        if credit_ms <= 0:
            return 0.0
        return exp(min(20 * (credit_ms / self._most_ms - samples / (samples + 1.5)), 0))

    def _overdraft_ms(self) -> float:
        later_ms = self._served_ms - _MINUTE_MS
        if later_ms < 0:
            promised = 1 + FIRST_MINUTE_FACTOR * self._served_ms / _MINUTE_MS
            return (FIRST_MINUTE_LIMIT - promised) * self._most_ms
        return min(OVERDRAFT_FACTOR * self.share * later_ms, OVERDRAFT_MINUTES * self._most_ms)


class Meter:
    """Adds up the thread's processor time inside its `with` blocks, which may nest."""

    __slots__ = ("_began_s", "_depth", "spent_ms")

    def __init__(self) -> None:
        self.spent_ms = self._began_s = 0.0
        self._depth = 0

    def __enter__(self) -> None:
        if not self._depth:
            self._began_s = time.thread_time()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.spent_ms += 1000 * (time.thread_time() - self._began_s)
