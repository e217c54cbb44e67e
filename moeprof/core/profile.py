"""Profile: what every reader returns and every analysis takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from moeprof.core.expert_loads import ExpertLoads
from moeprof.core.setup import Setup
from moeprof.core.steps import Floats, Ints, Steps
from moeprof.core.traffic import Percentiles, Traffic


@dataclass(frozen=True)
class KernelTotal:
    """All launches of one kernel in one phase. `phase` is None where no rule or span placed it."""

    name: str
    phase: str | None
    launches: int
    total_ms: float


@dataclass(frozen=True, eq=False)
class Collectives:
    """Communication calls, a row each, in the order in which the rank made them."""

    #: The step that holds the call.
    seq: Ints
    #: An index into `PHASES`.
    phase: Ints
    duration_ms: Floats
    #: What this rank sent, or NaN.
    size_bytes: Floats
    #: An index into `groups`. Ranks that talk to each other give their group the same name;
    #: "" stands for all the ranks of the run.
    group: Ints
    groups: tuple[str, ...] = ("",)
    #: On the clock of `Steps.start_ms`.
    start_ms: Floats | None = None


@dataclass(frozen=True, eq=False)
class Segments:
    """The stretches of one phase that sampled steps are made of, in order and without overlap."""

    #: On the clock of `Steps.start_ms`.
    start_ms: Floats
    duration_ms: Floats
    #: An index into `PHASES`.
    phase: Ints
    #: -1 outside the layers.
    layer: Ints


@dataclass(frozen=True, eq=False)
class DraftPasses:
    """The drafter's forward passes in sampled steps, where the engine lets them be told apart."""

    #: The step in which they ran, as in `Steps.seq`.
    seq: Ints
    #: Shape (steps, passes), in order, and NaN after a step's last. With EAGLE and MTP the first
    #: takes all the verified tokens, and each later one a token for each request. The later ones
    #: share their time evenly, since one graph may hold them all. `draft` has other work too.
    passes_ms: Floats


@dataclass(frozen=True, eq=False)
class Telemetry:
    """NVML's readings, a row each. NaN means that the device doesn't give that one."""

    #: On the clock of `Steps.start_ms`.
    time_ms: Floats
    sm_clock_mhz: Floats
    memory_clock_mhz: Floats
    power_w: Floats
    memory_used_bytes: Floats
    #: A running total, so only differences mean anything.
    energy_j: Floats
    #: Why the device was slowed at each reading, such as "power cap"; "" if it wasn't.
    throttle: tuple[str, ...]
    #: The highest clock in the files that were read, whatever stretch of them these rows cover.
    fastest_mhz: float = 0.0


@dataclass(frozen=True)
class RecordingCost:
    """What moeprof took from the server while it recorded, by its own measure."""

    PARTS: ClassVar = ("marks", "samples", "twins", "overlapped")

    #: Timing every step: the device's time, and the host's where the device was waiting for it.
    marks_ms: float
    #: Timing the phases of sampled steps, and reading them back.
    samples_ms: float
    #: Building the twins of CUDA graphs, after the first step.
    twins_ms: float
    #: The host's time for timing steps while the device was busy. It delays nothing.
    overlapped_ms: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Track:
    """What one rank measured in one run."""

    #: The file that it came from, and that file's format in words, such as "table".
    source: str
    format: str
    #: Tracks with the same `run` are the ranks of one run. Different runs are repeats, each
    #: with an offset of its own, so a reader keeps this unique across files and folders.
    run: str
    rank: int | None = None
    #: Ranks of one replica share their steps. Data-parallel replicas each serve other requests.
    replica: int = 0
    setup: Setup = field(default_factory=Setup)
    steps: Steps
    #: True where a row is an average over many steps: a request, a benchmark, a log interval.
    averaged: bool = False
    #: Union of kernels, copies and memsets in the whole input, in and out of steps.
    gpu_busy_ms: float | None = None
    #: Totals over the whole input, where the reader saw all the work, in and out of steps.
    phases_total_ms: Mapping[str, float] | None = None
    #: Time by the way that its phase was found: "spans", "kernel names" or "unattributed".
    attribution_ms: Mapping[str, float] = field(default_factory=dict)
    #: The phases that kernel names gave, in whole or in part. Spans or hooks gave the others.
    named_phases: frozenset[str] = frozenset()
    #: Phase to the reason that it couldn't be measured.
    unmeasured: Mapping[str, str] = field(default_factory=dict)
    #: By kind, phase, the layers or calls found, and those that the model needs: the samples.
    coverage: Mapping[tuple[str, str, int, int], int] = field(default_factory=dict)
    #: For each of the recorder's hooks: the layers in which it fired, and those that it was in.
    hooks: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    #: Configured k to the share of requests, over all decode steps, that accepted the first
    #: draft token, the second, and so on. The shares sum to accept_len − 1.
    accepted_by_position: Mapping[int, tuple[float, ...]] = field(default_factory=dict)
    #: Verified k to a typical decode step's time, in shape (layers, phases). NaN: no such span.
    layers_ms: Mapping[int, Floats] = field(default_factory=dict)
    kernels: tuple[KernelTotal, ...] = ()
    collectives: Collectives | None = None
    #: Only recordings in trace format 2 have these two.
    expert_loads: ExpertLoads | None = None
    draft_passes: DraftPasses | None = None
    #: Only read on request, since there are hundreds to a step.
    segments: Segments | None = None
    telemetry: Telemetry | None = None
    cost: RecordingCost | None = None
    #: Only moeprof's own recordings have this. Their steps are in order, and leave none out.
    traffic: Traffic | None = None
    #: What a benchmark or a server's metrics state of "itl_ms", "ttft_ms", "tpot_ms", "queue_ms".
    latency: Mapping[str, Percentiles] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Profile:
    """Any number of runs and ranks, with what the readers had to say about them."""

    tracks: tuple[Track, ...] = ()
    warnings: tuple[str, ...] = ()


def merge(profiles: Iterable[Profile]) -> Profile:
    """One profile with all the tracks, and each distinct warning once."""
    parts = list(profiles)
    return Profile(
        tuple(track for part in parts for track in part.tracks),
        tuple(dict.fromkeys(warning for part in parts for warning in part.warnings)),
    )
