"""Sampled steps that are slower than the rest, in simulation."""

import numpy as np
import pytest

from tests.analysis.helpers import phases, profile, track


def report(paced_ms, cost_ms):
    """Kernels take 1 + k ms, the host 6 ms, and sampling adds `cost_ms` to the host's part."""
    k, sampled = np.repeat([0, 2, 4], 40), np.tile([True, False, False, False], 30)
    unsplit = np.where(sampled, 0, np.nan)
    columns = {"phases_ms": phases(experts=1 + k + unsplit, other=6 + cost_ms + unsplit)}
    if paced_ms is not None:
        columns["paced_ms"] = phases(other=paced_ms + unsplit)
    step_ms = 7 + k + cost_ms * sampled
    return profile(track(k=k, batch=1, sampled=sampled, step_ms=step_ms, **columns)).report()


@pytest.mark.parametrize("cost_ms", [2, -1])
def test_the_cost_of_sampling_comes_out_of_what_the_host_paced(cost_ms):
    found = report(paced_ms=4 + cost_ms, cost_ms=cost_ms)
    for cell in found.cells:
        assert cell.phases_ms == pytest.approx({"experts": 1 + cell.k, "other": 6})
    assert found.fits[0].per_draft_token_by_phase["experts"] == pytest.approx(1)
    assert found.phases_ms["experts"] == pytest.approx(40 * (1 + 3 + 5))


@pytest.mark.parametrize(("paced_ms", "other_ms"), [(None, 8), (1, 7.25)])
def test_what_that_cannot_explain_is_shared_by_all_phases(paced_ms, other_ms):
    cell = report(paced_ms, cost_ms=2).cells[0]
    scale = 7 / (1 + other_ms)
    assert cell.phases_ms == pytest.approx({"experts": scale, "other": other_ms * scale})


@pytest.mark.parametrize(("paced_ms", "said"), [(5, "3.00 ms of a step (43%)"), (2.9, None)])
def test_a_finding_gives_the_hosts_part_without_the_cost_of_sampling(paced_ms, said):
    found = [f for f in report(paced_ms, cost_ms=2).findings if f.kind == "host_paced"]
    assert [(f.k, f.phase, said in f.message) for f in found] == [(0, "other", True)] * bool(said)


def test_totals_keep_to_each_context_and_outlast_a_stall():
    context = np.repeat([500, 20_000], [900, 100])
    sampled = np.isin(np.arange(1000), np.r_[0:48:4, 900:948:4])
    unsplit = np.where(sampled, 0, np.nan)
    other_ms = 6 + 2.0 * sampled
    other_ms[4] = 300
    experts_ms = np.where(context > 500, 3.3, 3)
    steps = track(
        k=0,
        batch=1,
        context=context,
        sampled=sampled,
        step_ms=experts_ms + other_ms,
        phases_ms=phases(experts=experts_ms + unsplit, other=other_ms + unsplit),
        paced_ms=phases(other=other_ms + unsplit),
    )
    assert profile(steps).report().phases_ms["experts"] == pytest.approx(3030, rel=0.03)
