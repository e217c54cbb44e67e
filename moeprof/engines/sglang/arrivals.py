"""Carrying each request's time of arrival from SGLang's API server to its scheduler.

Between the two lie tokenising and the wait for the step that is running. SGLang sends the request's
statistics along, but leaves their times out.
"""

import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from moeprof.record.fuses import Fuse
from moeprof.record.hooks.patches import Patches

_ARRIVED = "_moeprof_arrived_unix_s"


def install(module: ModuleType) -> None:
    fuse, patches = Fuse("passing on of SGLang's arrival times"), Patches()

    def get_state(original: Callable[..., Any], stats: Any) -> Any:
        state = original(stats)
        if fuse.intact:
            with fuse:
                state[_ARRIVED] = getattr(stats, _ARRIVED) or _unix_s(stats.created_time)
        return state

    # SGLang copies only those attributes to the scheduler's statistics that they already have.
    patches.set(module.ReqTimeStatsBase, _ARRIVED, None)
    for sender in (module.APIServerReqTimeStats, module.DPControllerReqTimeStats):
        patches.around(sender, "__getstate__", get_state)


def arrived_unix_s(stats: Any) -> float:
    """From the scheduler's statistics. The API server's clock may be ahead of this machine's."""
    received_unix_s = _unix_s(stats.scheduler_recv_time) or time.time()
    return min(getattr(stats, _ARRIVED, None) or received_unix_s, received_unix_s)


def _unix_s(counter_s: float) -> float | None:
    """SGLang takes its times from `perf_counter`, and leaves at 0 those that it hasn't taken."""
    return time.time() - (time.perf_counter() - counter_s) if counter_s else None
