"""A simulated host queues stretches of work, and a simulated device runs them."""

import pytest

from moeprof.record.pace import Queued, host_paced_ms

SYNC = None


def paced_ms(*stretches, backlog_ms=0.0):
    """Each stretch is (host ms, device ms), and ends in a mark. With SYNC the host waits for it."""
    now_ms, free_ms = 500.0, 500.0 + backlog_ms
    start_ms, queued, reached_ms = free_ms, [], []
    for host_ms, device_ms in stretches:
        previous_ms = free_ms
        busy_until_ms = max(free_ms, now_ms) + device_ms
        now_ms = busy_until_ms if host_ms is SYNC else now_ms + host_ms
        queued.append(Queued(now_ms, bool(queued) and previous_ms <= now_ms))
        free_ms = max(busy_until_ms, now_ms) + 0.005
        reached_ms.append(free_ms - start_ms)
    return host_paced_ms(queued, reached_ms)


MARK, LAUNCH = (0.02, 0), 0.03


def test_slow_python_between_short_graphs_sets_the_pace():
    found_ms = paced_ms(*[(1.0, 0.05), MARK, (LAUNCH, 0.3)] * 6)
    assert found_ms == pytest.approx(5 * 0.74, abs=0.25)  # each graph hides 0.27 ms of the next


@pytest.mark.parametrize("backlog_ms", [0, 30])
def test_python_that_hides_behind_long_graphs_does_not(backlog_ms):
    assert paced_ms(*[(1.0, 0.05), MARK, (LAUNCH, 3)] * 6, backlog_ms=backlog_ms) < 0.1


def test_a_loop_that_synchronises_after_each_graph_does_not():
    assert paced_ms(*[MARK, (LAUNCH, 3), (SYNC, 0.01)] * 6) < 0.4


def test_one_long_eager_stretch_that_ends_by_synchronising_does_not():
    assert paced_ms(MARK, (SYNC, 9), MARK, (LAUNCH, 3)) < 0.1


def test_a_host_that_waits_for_an_earlier_step_does_not():
    assert paced_ms((9, 0.1), (LAUNCH, 4), (9, 5), (LAUNCH, 6), (9, 5), backlog_ms=12) == 0
