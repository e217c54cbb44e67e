"""The layout of trace.json: Chrome trace JSON, with one event on each line.

docs/trace-format.md describes it. Add only optional fields, columns and tables. Anything else needs
a new `FORMAT_VERSION`, and a reader for the old one.
"""

from pathlib import PurePath
from typing import Annotated, Literal

import msgspec

from moeprof.core.setup import Setup

FORMAT_VERSION = 2

Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
Kind = Literal["decode", "prefill", "mixed", "unknown"]
#: What the recorder can see for itself. `unknown` only says where the serving thread was.
Cause = Literal["compile", "gc", "preemption", "descheduled", "profiler", "unknown"]

SPANS, KERNEL_NAMES, UNATTRIBUTED = "spans", "kernel names", "unattributed"
#: The time of layers that a sample skipped, which is split as that of the layers that it timed.
LIKE_OTHER_LAYERS = "like other layers"
#: A stretch of time that moeprof itself added. It is taken out of the step.
OWN = "moeprof"


class Header(msgspec.Struct, kw_only=True):
    """The value of the top-level key "moeprof"."""

    format: int
    version: str
    #: The same in all the parts of one recording.
    id: str
    #: The same in all the ranks of one run. Later runs in one folder may use it again.
    run: str
    part: Count = 0
    rank: Count | None = None
    replica: Count = 0
    started_unix_s: float = 0.0
    #: The file name that was asked for, which all starts share, and the one that this start took.
    name: str = ""
    file: str = ""
    #: The tables in a block, in order, each with its columns.
    tables: list[tuple[str, list[str]]] = []


class Collective(msgspec.Struct, array_like=True, gc=False):
    phase: str
    #: From the start of its step.
    start_ms: Amount
    duration_ms: Amount
    size_bytes: Amount | None = None
    group: str = ""


class ExpertCount(msgspec.Struct, array_like=True, gc=False):
    """The load of this rank's experts in one layer."""

    layer: Count | None
    distinct: Count
    busiest_tokens: Count
    tokens: Count


class Placement(msgspec.Struct, omit_defaults=True, gc=False):
    """Which expert is in each slot. `number` rises whenever the engine moves some."""

    number: Count
    slots: Annotated[int, msgspec.Meta(ge=1, le=2048)]
    #: Left out where an earlier sample with the same number has it.
    experts: bytes | None = None


class Loads(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """The tokens that chose each expert in one sampled step. `trace_loads` packs them."""

    seq: Count
    repeat: Count = 0
    layers: list[Count]
    experts: Annotated[int, msgspec.Meta(ge=1, le=2048)]
    tokens: bytes
    figures: bytes
    #: They are this rank's share of the tokens, and not those of all the ranks.
    own_tokens: bool = False
    placement: Placement | None = None


class StepRecord(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """A finished step. The fields from `phases_ms` on are there for sampled steps only."""

    seq: Count
    step_ms: Amount
    kind: Kind = "decode"
    #: How often `Recorder.new_run` had been called.
    repeat: Count = 0
    k: Count | None = None
    configured_k: Count | None = None
    speculating: bool | None = None
    batch: Count | None = None
    context: Amount | None = None
    #: Draft tokens accepted in the batch, and the requests that accepted each position.
    accepted: Count | None = None
    accepted_by_position: list[Count] | None = None
    sampled: bool = False
    untimed: bool = False
    #: After it, the engine said that it was waiting for requests.
    waits: bool = False
    #: In a prefill or mixed step: the prompt tokens that it read, and the requests that decoded.
    prefill_tokens: Count | None = None
    decoding: Count | None = None
    #: The CUDA graphs that it launched.
    graphs: Count | None = None
    #: From its end until the engine had its tokens. That spans two clocks, which drift apart, so
    #: only its change from step to step has a meaning.
    output_delay_ms: Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)] | None = None
    phases_ms: dict[str, Amount] | None = None
    #: The part of each phase in which the host set the pace.
    paced_ms: dict[str, Amount] | None = None
    attribution_ms: dict[str, Amount] | None = None
    #: The phases that were told by kernel names, not by spans.
    named_phases: list[str] | None = None
    layers_ms: dict[str, list[Amount | None]] | None = None
    collectives: list[Collective] | None = None
    experts: list[ExpertCount] | None = None
    loads: Loads | None = None
    #: The drafter's forward passes, in order.
    passes_ms: list[Amount] | None = None
    #: For each phase that the model's shape calls for: the layers (for `collective`, the calls)
    #: that were found, and those that are needed.
    coverage: dict[str, tuple[Count, Count]] | None = None
    #: Part of the step ran in a CUDA graph without a twin, and all of that is in `other`.
    opaque: bool = False
    host_bound: bool = False
    #: The step from start to end, as (phase, layer, duration_ms).
    stretches: list[tuple[str, Count | None, Amount]] | None = None


class Notes(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What is known about the run so far. Each one replaces the last."""

    setup: Setup = msgspec.field(default_factory=Setup)
    unmeasured: dict[str, str] = {}
    warnings: list[str] = []
    dropped_steps: Count = 0
    #: For each hook on an engine or a model: the layers in which it has fired, and those it is in.
    hooks: dict[str, tuple[Count, Count]] = {}


class Reading(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One look at the device through NVML."""

    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    power_w: float | None = None
    memory_used_bytes: float | None = None
    energy_j: float | None = None
    throttle: str = ""


class Event(msgspec.Struct, tag_field="cat", kw_only=True, gc=False):
    """Chrome's own fields. Its times are in microseconds, here since the Recorder opened."""

    name: str
    ph: str
    ts: Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)] = 0.0
    pid: int = 0
    tid: int = 0


class PackedBlock(msgspec.Struct, omit_defaults=True):
    #: How many rows each of the header's tables has.
    rows: list[Count]
    data: bytes
    #: The names that the column `group` of the collectives refers to.
    groups: list[str] = []
    loads: list[Loads] = []


class BlockEvent(Event, tag="block", kw_only=True):
    """The steps that finished since the last block, with their samples and requests."""

    ph: str = "X"
    dur: float
    args: PackedBlock


class DrawnEvent(Event, tag="drawn", kw_only=True):
    """A step, a phase or a span for Perfetto to draw. The blocks hold the data."""

    ph: str = "X"
    dur: float
    args: dict[str, Count] = {}


class Sighting(msgspec.Struct, omit_defaults=True):
    #: The step that was held up. A preemption holds up a request instead, and has none.
    seq: Count | None = None
    detail: str = ""


class CauseEvent(Event, tag="cause", kw_only=True):
    """What was seen to hold up a step. Its name is a `Cause`."""

    ph: str = "X"
    dur: Amount
    args: Sighting


class ReadingEvent(Event, tag="nvml", kw_only=True):
    name: str = "device"
    ph: str = "i"
    args: Reading


class NotesEvent(Event, tag="notes", kw_only=True):
    name: str = "moeprof_notes"
    ph: str = "M"
    args: Notes


class LabelEvent(Event, tag="label", kw_only=True):
    """Names a process or a row in Perfetto."""

    ph: str = "M"
    args: dict[str, str]


class EndEvent(Event, tag="end", kw_only=True):
    """Always last, and overwritten as the file grows. Its time is that of the last write.

    No step is missing if it says `closed`, or `idle`: the engine was waiting for requests.
    """

    name: str = "moeprof_end"
    ph: str = "M"
    args: dict[str, bool]


def file_name(asked: str, start: int, rank: int | None) -> str:
    """The file of the `start`-th recording that asked for one name."""
    name = PurePath(asked)
    numbered = name.stem if start == 1 else f"{name.stem}-{start}"
    return f"{numbered}{'' if rank is None else f'.rank{rank}'}{name.suffix}"


def part_name(stem: str, recording_id: str, part: int | str) -> str:
    """The file name that an earlier part of a recording is moved to."""
    return f"{stem}.{recording_id}.part{part}.json"
