"""The hops between SGLang's processes. test_offline_engines.py runs the first in real SGLang."""

import copy
import time
from types import SimpleNamespace as Space

import pytest

from moeprof.engines.sglang import arrivals


@pytest.fixture
def sglang():
    class Base:
        created_time = scheduler_recv_time = 0.0

        def __getstate__(self):
            return {"enable_metrics": False}

        @classmethod
        def new_from_obj(cls, other):
            new = cls()
            vars(new).update({key: v for key, v in vars(other).items() if hasattr(new, key)})
            return new

    senders = ("APIServerReqTimeStats", "DPControllerReqTimeStats")
    module = Space(ReqTimeStatsBase=Base, **{name: type(name, (Base,), {}) for name in senders})
    arrivals.install(module)
    return module


def waited_s(sglang, created_ago_s, *, controller=False):
    """The scheduler received the request a second ago. A copy takes the state as pickle does."""
    stats = sglang.APIServerReqTimeStats()
    if created_ago_s is not None:
        stats.created_time = time.perf_counter() - created_ago_s
    if controller:
        stats = sglang.DPControllerReqTimeStats.new_from_obj(copy.copy(stats))
    received = sglang.ReqTimeStatsBase.new_from_obj(copy.copy(stats))
    received.scheduler_recv_time = time.perf_counter() - 1
    return time.time() - arrivals.arrived_unix_s(received)


@pytest.mark.parametrize("controller", [False, True])
def test_a_request_arrives_when_the_api_server_gets_it(sglang, controller):
    assert waited_s(sglang, 5, controller=controller) == pytest.approx(5, abs=0.4)


@pytest.mark.parametrize("created_ago_s", [None, -5], ids=["no time", "a clock that is ahead"])
def test_it_arrives_no_later_than_the_scheduler_receives_it(sglang, created_ago_s):
    assert waited_s(sglang, created_ago_s) == pytest.approx(1, abs=0.4)


def test_a_fault_of_ours_leaves_the_state_as_it_was(sglang, caplog):
    del sglang.ReqTimeStatsBase.created_time
    assert sglang.APIServerReqTimeStats().__getstate__() == {"enable_metrics": False}
    assert "arrival times is off" in caplog.text
