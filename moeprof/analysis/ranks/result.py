"""What comparing ranks yields."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from moeprof.core.results import Finding


@dataclass(frozen=True, kw_only=True)
class RankRow:
    """One rank of one run. Figures are per step, and None where they aren't known."""

    #: Counts the runs of the input from 0, so that equal ranks of different runs stay apart.
    run: int
    replica: int
    rank: int
    #: All the steps that the rank recorded, and the median time of its decode steps.
    steps: int
    step_ms: float | None = None
    #: The steps behind the means below: those that every rank of the replica sampled. Each is
    #: weighted by the steps that it stands for.
    compared_steps: int = 0
    #: Time outside communication calls, and inside them.
    work_ms: float | None = None
    communication_ms: float | None = None
    #: These three sum to communication_ms. Unsplit calls have peers that can't be matched.
    transfer_ms: float | None = None
    waiting_ms: float | None = None
    unsplit_ms: float | None = None
    waiting_by_phase_ms: Mapping[str, float] = field(default_factory=dict)
    phases_ms: Mapping[str, float] = field(default_factory=dict)
    sent_bytes: float | None = None
    #: In one MoE layer: (token, expert) pairs served, and experts that got a token.
    expert_tokens: float | None = None
    distinct_experts: float | None = None
    #: expert_tokens over the mean of all ranks: 1 is an even share.
    expert_load: float | None = None
    straggler: bool = False


@dataclass(frozen=True)
class RanksResult:
    """`rows` is empty where no run has more than one rank."""

    rows: tuple[RankRow, ...] = ()
    findings: tuple[Finding, ...] = ()
    warnings: tuple[str, ...] = ()
