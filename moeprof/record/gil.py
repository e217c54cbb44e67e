"""Spreading a background thread's work thinly, so that it barely holds up the serving thread.

An engine's host often runs only a fraction of a step ahead of its device. Work done in one burst
would use up that lead and stall the device; the same work in slivers fits inside it.
"""

import threading
import time

#: After this long with the GIL, the thread gives way at its next chance. Python allows it 5 ms.
#: Much less would be no gain: in a virtual machine, handing the GIL over and back can take 0.3 ms.
STRETCH_S = 0.0004
PAUSE_S = 0.005


class Slivers:
    """Cuts each round of work into stretches. Past `patience_s`, a round no longer pauses."""

    def __init__(self, patience_s: float, wake: threading.Event) -> None:
        self._patience_s = patience_s
        self._wake = wake
        self._until_s = self._stretch_began_s = 0.0

    def begin_round(self) -> None:
        self._stretch_began_s = time.perf_counter()
        self._until_s = self._stretch_began_s + self._patience_s

    def give_way(self) -> None:
        """Pause if the stretch is over. Setting `wake` ends this pause and all later ones."""
        now_s = time.perf_counter()
        if now_s - self._stretch_began_s > STRETCH_S:
            if now_s > self._until_s or self._wake.wait(PAUSE_S):
                time.sleep(1e-6)
            self._stretch_began_s = time.perf_counter()
