"""The times of SGLang's requests, from the statistics that it keeps of each."""

import time
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from moeprof.engines.sglang.arrivals import arrived_unix_s
from moeprof.record.fuses import Fuse
from moeprof.record.hooks.methods import Hooks, Original
from moeprof.record.request_times import Request

_TIMES = "_moeprof_times"


class RequestHooks:
    def __init__(self, hooks: Hooks, scheduler: Any) -> None:
        self._hooks = hooks
        self._fuse = Fuse("recording of SGLang's requests", hooks.rec.warn)
        #: By the id of each one's statistics, which don't know their request.
        self._requests: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._patched = False
        hooks.around(scheduler, "_add_request_to_queue", self._queue)

    def _queue(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self._fuse.intact:
            with self._fuse:
                self._follow(args[0] if args else kwargs["req"])
        return original(*args, **kwargs)

    def _follow(self, request: Any) -> None:
        stats = request.time_stats
        if id(stats) in self._requests:
            if stats.forward_entry_time:  # it was retracted
                getattr(request, _TIMES).preempted()
            return
        if not self._patched:
            self._patched = True
            self._after(type(stats), "set_forward_entry_time", lambda times, _: times.scheduled())
            self._after(type(stats), "set_prefill_finished_time", lambda times, _: times.token())
            self._after(type(stats), "set_completion_time", _end)
        tell, prompt_tokens = self._hooks.rec.tracker.requests.append, len(request.origin_input_ids)
        setattr(request, _TIMES, Request(tell, time.time, prompt_tokens, arrived_unix_s(stats)))
        self._requests[id(stats)] = request

    def _after(self, kind: type, name: str, then: Callable[[Request, Any], None]) -> None:
        def hook(original: Original, stats: Any, *args: Any, **kwargs: Any) -> Any:
            if self._fuse.intact and (request := self._requests.get(id(stats))) is not None:
                with self._fuse:
                    then(getattr(request, _TIMES), request)
            return original(stats, *args, **kwargs)

        self._hooks.around(kind, name, hook)


def _end(times: Request, request: Any) -> None:
    # Drafts can be accepted past the last token that the client gets.
    times.end(len(getattr(request, "output_ids_through_stop", request.output_ids)))
