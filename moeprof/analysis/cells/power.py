"""What NVML's readings say about each decode step: its energy, and whether it was throttled."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from moeprof.analysis.cells.step_table import StepTable
from moeprof.analysis.stats import NOTABLE
from moeprof.core.phases import DECODE
from moeprof.core.profile import Telemetry
from moeprof.core.results import Finding
from moeprof.core.steps import Bools, Floats, Steps, Timing

#: A clock that stays within this share of its usual speed has not been slowed.
_SAME_CLOCK = 0.98
#: Unless it is throttled, a device is idle below this share of its fastest clock.
_IDLE_CLOCK = 0.5
#: The quantile that stands for the fastest of some readings, a stray one aside.
_REACHED = 0.9
#: The energy between two readings is that of decoding if decode steps fill this share of the time.
_COVERED = 0.95


@dataclass(frozen=True, eq=False)
class Power:
    """A row for each of the table's, and the evidence of throttling."""

    energy_j: Floats
    throttled: Bools
    #: The share of its usual clock that a throttled step had lost.
    clock_loss: Floats
    reasons: set[str] = field(default_factory=set)
    slowed_mhz: list[float] = field(default_factory=list)
    free_mhz: list[float] = field(default_factory=list)

    def evidence(self) -> dict[str, Any]:
        """As a finding gives it."""
        slowed, free = self.slowed_mhz, self.free_mhz
        return {
            "reasons": sorted(self.reasons),
            "slowed_mhz": np.quantile(slowed, [0, 0.5, 1]).tolist() if slowed else None,
            "free_mhz": float(np.median(free)) if free else None,
        }


def read_power(table: StepTable) -> Power:
    count, steps = len(table.steps), table.steps
    if not any(track.telemetry for track in table.tracks):
        unknown, never, none = (np.broadcast_to(blank, count) for blank in (np.nan, False, 0.0))
        return Power(unknown, never, none)
    power = Power(np.full(count, np.nan), np.zeros(count, dtype=bool), np.zeros(count))
    # What a stall takes beyond its cell's usual step is a wait, like a gap between steps.
    stalled = steps.status == Timing.STALLED
    usual_ms = table.cells.median(steps.step_ms, ~stalled)[table.cells.ids]
    working_ms = np.where(stalled, np.fmin(usual_ms, steps.step_ms), steps.step_ms)
    edges = np.searchsorted(table.track, np.arange(len(table.tracks) + 1))
    for track, rows in zip(table.tracks, map(slice, edges[:-1], edges[1:]), strict=True):
        if track.telemetry:
            power.energy_j[rows] = _energy_j(track.telemetry, track.steps, working_ms[rows])
            _add_throttling(power, rows, track.telemetry, track.steps)
    return power


class Throttling(NamedTuple):
    """Of one rank, over all its runs."""

    #: The share of its decode time that was throttled, and the share of its clock that that took.
    share: float = 0.0
    lost_share: float = 0.0
    #: None unless there are several.
    rank: int | None = None


def worst_throttling(power: Power, table: StepTable) -> Throttling:
    if not power.throttled.any():
        return Throttling()
    ranks, of_track = np.unique([track.rank or 0 for track in table.tracks], return_inverse=True)
    step_ms = np.nan_to_num(table.steps.step_ms)
    all_ms, throttled_ms, lost_ms = (
        np.bincount(of_track[table.track], step_ms * share)
        for share in (1, power.throttled, power.clock_loss)
    )
    shares, lost = np.array([throttled_ms, lost_ms]) / np.maximum(all_ms, 1e-9)
    at = np.lexsort((shares, lost))[-1]
    rank = int(ranks[at]) if len(ranks) > 1 else None
    return Throttling(float(shares[at]), float(lost[at]), rank)


def throttled_overall(power: Power, table: StepTable) -> Iterator[Finding]:
    if (worst := worst_throttling(power, table)).share >= NOTABLE:
        yield Finding.of("throttled", **worst._asdict(), **power.evidence())


def _add_throttling(power: Power, rows: slice, telemetry: Telemetry, steps: Steps) -> None:
    """A step goes by its nearest reading. A cap that leaves the clock where it was is no harm."""
    clock_mhz, time_ms = telemetry.sm_clock_mhz, telemetry.time_ms
    fastest_mhz = telemetry.fastest_mhz
    flagged = np.array([bool(reason) for reason in telemetry.throttle], dtype=bool)
    edges_ms = _stretches_ms(steps.start_ms, steps.step_ms).ravel()
    in_steps = np.searchsorted(edges_ms, time_ms, side="right") % 2 == 1

    def awake_mhz(readings: Bools) -> Floats:
        """Their clocks, but for idle ones; and only those taken in a step, if any was."""
        awake = readings & (clock_mhz >= _IDLE_CLOCK * np.nanmax(clock_mhz, initial=fastest_mhz))
        return np.asarray(clock_mhz[awake & in_steps if (awake & in_steps).any() else awake])

    free_mhz, capped_mhz = awake_mhz(~flagged), clock_mhz[flagged & np.isfinite(clock_mhz)]
    if not len(free_mhz) and fastest_mhz > capped_mhz.max(initial=0):  # outside this stretch
        free_mhz = np.array([fastest_mhz])
        power.free_mhz.append(fastest_mhz)
    # What the device reaches under a cap it reaches without one, whatever it showed as it woke.
    usual_mhz = float(np.quantile(capped_mhz, _REACHED)) if len(capped_mhz) else np.nan
    slowed = flagged
    if len(free_mhz):
        usual_mhz = max(usual_mhz, float(np.median(free_mhz)))
        slowed = flagged & ~(clock_mhz >= _SAME_CLOCK * usual_mhz)
    start_ms = steps.start_ms[steps.kind == DECODE]
    nearest = np.searchsorted((time_ms[1:] + time_ms[:-1]) / 2, start_ms)
    power.throttled[rows] = slowed[nearest] & np.isfinite(start_ms)
    loss = np.nan_to_num(1 - clock_mhz / max(usual_mhz, 1)).clip(0)
    power.clock_loss[rows] = loss[nearest] * power.throttled[rows]
    power.reasons.update(telemetry.throttle[index] for index in np.flatnonzero(slowed))
    power.slowed_mhz.extend(clock_mhz[slowed & np.isfinite(clock_mhz)].tolist())
    power.free_mhz.extend(awake_mhz(~slowed).tolist())


def _energy_j(telemetry: Telemetry, steps: Steps, working_ms: Floats) -> Floats:
    """The device's energy during each decode step, of which `working_ms` was not spent waiting.

    NaN between two readings that have a wait or a prefill between them, since its lower or higher
    power would be spread over the decode steps.
    """
    decode = steps.kind == DECODE
    start_ms, step_ms = steps.start_ms[decode], steps.step_ms[decode]
    if (total := _running_energy(telemetry)) is None:
        return np.full(len(start_ms), np.nan)
    time_ms, energy_j = total
    unusable = _filled_ms(time_ms, start_ms, working_ms) < _COVERED * np.diff(time_ms)
    unusable |= _filled_ms(time_ms, steps.start_ms[~decode], steps.step_ms[~decode]) > 0
    unusable |= np.diff(energy_j) < 0

    def during_steps(running: Floats) -> Floats:
        before, after = (
            np.interp(moment_ms, time_ms, running, left=np.nan, right=np.nan)
            for moment_ms in (start_ms, start_ms + step_ms)
        )
        return np.asarray(after - before)

    spoiled = during_steps(np.concatenate([[0.0], np.cumsum(unusable)])) > 0
    return np.where(spoiled, np.nan, during_steps(energy_j))


def _stretches_ms(start_ms: Floats, duration_ms: Floats) -> Floats:
    """Shape (steps, 2): starts and ends in order, cut so that none overlaps an earlier one."""
    placed = np.flatnonzero(np.isfinite(start_ms + duration_ms))
    placed = placed[np.argsort(start_ms[placed], kind="stable")]
    edges_ms = np.column_stack([start_ms[placed], start_ms[placed] + duration_ms[placed]])
    return np.maximum.accumulate(edges_ms.ravel()).reshape(-1, 2)


def _filled_ms(time_ms: Floats, start_ms: Floats, duration_ms: Floats) -> Floats:
    """How much of the time from each moment to the next these steps fill."""
    if not len(stretches_ms := _stretches_ms(start_ms, duration_ms)):
        return np.zeros(len(time_ms) - 1)
    totals_ms = np.concatenate([[0.0], np.cumsum(np.diff(stretches_ms))])
    until_ms = np.interp(time_ms, stretches_ms.ravel(), np.repeat(totals_ms, 2)[1:-1])
    return np.asarray(np.diff(until_ms))


def _running_energy(telemetry: Telemetry) -> tuple[Floats, Floats] | None:
    """Times and joules so far: the device's own counter, or else its power summed over time."""
    counted = np.isfinite(telemetry.energy_j)
    if counted.sum() > 1:
        return telemetry.time_ms[counted], telemetry.energy_j[counted]
    read = np.isfinite(telemetry.power_w)
    if read.sum() < 2:
        return None
    time_ms, power_w = telemetry.time_ms[read], telemetry.power_w[read]
    joules = (power_w[1:] + power_w[:-1]) / 2 * np.diff(time_ms) / 1000
    return time_ms, np.concatenate([[0.0], np.cumsum(joules)])
