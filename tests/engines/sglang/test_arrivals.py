"""The hops between SGLang's processes. test_offline_engines.py runs the first in real SGLang."""

import copy
import math
import time
from types import SimpleNamespace as Space

import pytest

from moeprof.engines.sglang import arrivals


@pytest.fixture
def sglang():
    class Base:
        created_time = scheduler_recv_time = 0.0

        def set_created_time(self, ts=None):
            self.created_time = ts or time.perf_counter()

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


def waited_s(sglang, stats, received_ago_s=0):
    """How long ago the scheduler takes it to have arrived. A copy has the state, as in pickle."""
    received = sglang.ReqTimeStatsBase.new_from_obj(copy.copy(stats))
    received.scheduler_recv_time = time.perf_counter() - received_ago_s
    return time.time() - arrivals.arrived_unix_s(received)


def created(sglang, ago_s):
    stats = sglang.APIServerReqTimeStats()
    stats.set_created_time(time.perf_counter() - ago_s)
    return stats


def test_a_request_arrives_when_the_api_server_gets_it(sglang):
    stats = created(sglang, 5)
    assert waited_s(sglang, stats) == pytest.approx(5, abs=0.9)
    passed_on = sglang.DPControllerReqTimeStats.new_from_obj(copy.copy(stats))
    assert waited_s(sglang, passed_on) == pytest.approx(5, abs=0.9)


@pytest.mark.parametrize("ago_s", [3600, 1e308, math.inf, math.nan, -3600])
def test_a_time_that_a_client_made_up_is_not_used(sglang, ago_s):
    assert waited_s(sglang, created(sglang, ago_s)) == pytest.approx(0, abs=0.9)


def test_it_arrives_no_later_than_the_scheduler_receives_it(sglang):
    for stats in (sglang.APIServerReqTimeStats(), created(sglang, 0)):
        assert waited_s(sglang, stats, received_ago_s=5) == pytest.approx(5, abs=0.9)


def test_a_fault_of_ours_stays_out_of_the_server(sglang, caplog):
    stats = sglang.APIServerReqTimeStats()
    stats.set_created_time("noon")
    assert stats.created_time == "noon"
    assert "arrival times is off" in caplog.text
