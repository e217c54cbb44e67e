"""Small simulated profiles whose answers can be worked out by hand, and two real ones."""

from dataclasses import fields

import numpy as np

from moeprof.api import Profile
from moeprof.core.phases import PHASE_INDEX, PHASES
from moeprof.core.profile import Track
from moeprof.core.setup import Setup
from moeprof.core.steps import Steps
from tests.conftest import ROOT

#: Two real recordings of vLLM on an H200 under the same traffic. In the second, decode steps often
#: wait for the host, and the times of the steps' tokens are unknown.
NOTEBOOK_TRACE = ROOT / "notebooks" / "vllm_traffic.json.gz"
SLOW_HOST_TRACE = ROOT / "tests" / "analysis" / "slow_host.json.gz"
_TRACK_FIELDS = {field.name for field in fields(Track)}


def track(run="run", **values):
    """Columns of `Steps` and fields of `Track`, side by side. Scalars fill a column."""
    columns = {name: values.pop(name) for name in list(values) if name not in _TRACK_FIELDS}
    count = max(len(column) if np.ndim(column) else 1 for column in columns.values())
    values = {"source": f"{run}.json", "format": "test", **values}
    return Track(run=run, steps=Steps.of(count, **columns), **values)


def profile(*tracks):
    return Profile(tracks)


def phases(**columns):
    """A `phases_ms` column from one column per phase."""
    count = max(np.size(column) for column in columns.values())
    table = np.full((count, len(PHASES)), np.nan)
    for phase, column in columns.items():
        table[:, PHASE_INDEX[phase]] = column
    return table


def split_track(run, k, **columns):
    """A track whose step time is the sum of the phases named among `columns`."""
    named = {name: np.add(columns.pop(name), 0.0 * k) for name in PHASES if name in columns}
    table = phases(**named)
    return track(run, k=k, step_ms=np.nansum(table, axis=1), phases_ms=table, **columns)


def distinct(tokens, experts=64, top_k=4):
    return experts * (1 - (1 - top_k / experts) ** np.asarray(tokens))


def moe_step_ms(k, batch, context):
    return 5 + 0.2 * distinct(batch * (k + 1)) + 1e-4 * batch * context + 0.5 * (k > 0)


def moe_sweep(*, counts=True, setup=None, ks=(0, 1, 2, 4, 6), batches=(1, 2, 4), contexts=None):
    """A row per cell of `moe_step_ms`, with 0.1% of noise."""
    grid = np.meshgrid(ks, batches, contexts or (4000, 16_000))
    k, batch, context = (axis.ravel() for axis in grid)
    noise = np.random.default_rng(0).normal(1, 0.001, len(k))
    return profile(
        track(
            k=k,
            batch=batch,
            context=context,
            step_ms=moe_step_ms(k, batch, context) * noise,
            accept_len=(1 - 0.7 ** (k + 1)) / 0.3,
            distinct_experts=distinct(batch * (k + 1)) if counts else np.nan,
            setup=setup or Setup(),
        )
    )


def findings(report, kind):
    return [finding for finding in report.findings if finding.kind == kind]


def words(result):
    """A result's text, with its line breaks undone."""
    return " ".join(repr(result).split())
