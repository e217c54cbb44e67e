"""Spreading a background thread's work thinly, so that it barely holds up the serving thread.

An engine's host often runs only a fraction of a step ahead of its device. Work done in one burst
would use up that lead and stall the device; the same work in slivers fits inside it.
"""

import threading
import time

#: The longest that the thread keeps the GIL at a stretch. Left alone, Python would allow it 5 ms.
STRETCH_S = 0.0001
_LONGEST_PAUSE_S = 0.005


class Slivers:
    """Cuts each round of work into stretches, with pauses that spread them over `spread_s`."""

    def __init__(self, spread_s: float, wake: threading.Event) -> None:
        self._spread_s = spread_s
        self._wake = wake
        self._stretches = 0
        self._pause_s = self._until_s = self._stretch_began_s = 0.0

    def begin_round(self) -> None:
        """It is taken to be as much work as the last one."""
        self._pause_s = min(self._spread_s / (self._stretches + 1), _LONGEST_PAUSE_S)
        self._stretches = 0
        self._stretch_began_s = time.perf_counter()
        self._until_s = self._stretch_began_s + self._spread_s

    def give_way(self) -> None:
        """Pause if the stretch is over. Setting `wake` ends this pause and all later ones."""
        now_s = time.perf_counter()
        if now_s - self._stretch_began_s > STRETCH_S:
            self._stretches += 1
            if now_s > self._until_s or self._wake.wait(self._pause_s):
                time.sleep(1e-6)
            self._stretch_began_s = time.perf_counter()
