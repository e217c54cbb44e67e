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
#: An HTTP handler may date a request back, to before its chat template. A client can set that same
#: field to anything, such as a time on another machine's clock.
_MOST_BACKDATED_S = 10


def install(module: ModuleType) -> None:
    fuse, patches = Fuse("passing on of SGLang's arrival times"), Patches()

    def set_created(original: Callable[..., Any], stats: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(stats, *args, **kwargs)
        with fuse:
            ago_s = time.perf_counter() - stats.created_time
            setattr(stats, _ARRIVED, time.time() - (ago_s if 0 < ago_s < _MOST_BACKDATED_S else 0))
        return result

    def get_state(original: Callable[..., Any], stats: Any) -> Any:
        state = original(stats)
        with fuse:
            state[_ARRIVED] = getattr(stats, _ARRIVED)
        return state

    # SGLang copies only those attributes to the scheduler's statistics that they already have.
    patches.set(module.ReqTimeStatsBase, _ARRIVED, None)
    patches.around(module.APIServerReqTimeStats, "set_created_time", set_created)
    for sender in (module.APIServerReqTimeStats, module.DPControllerReqTimeStats):
        patches.around(sender, "__getstate__", get_state)


def arrived_unix_s(stats: Any) -> float:
    """From the scheduler's statistics. The API server's clock may be ahead of this machine's."""
    received_s = stats.scheduler_recv_time or time.perf_counter()
    received_unix_s: float = time.time() - (time.perf_counter() - received_s)
    return min(getattr(stats, _ARRIVED, None) or received_unix_s, received_unix_s)
