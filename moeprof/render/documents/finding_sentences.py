"""The sentences of the findings that take more than a template."""

from collections.abc import Callable

from moeprof.core.results import Finding
from moeprof.core.wording import at, listing, ms, place, where

_PHASE_WORDS = {
    "draft": "the drafter",
    "router": "the router",
    "collective": "collective communication",
    "other": "the rest of the forward pass",
    "sample": "sampling",
    "idle": "idle time",
}
#: The experts' share of a draft token's cost is told from here up, even where it isn't the largest.
_NOTABLE = 0.2


def _here(finding: Finding) -> str:
    return where(finding.k, place(finding.batch, finding.context))


def _too_slow(finding: Finding) -> str:
    n = finding.numbers
    beside = where(
        n["beside_k"], place(n["beside_batch"], None) if n["beside_batch"] != finding.batch else ""
    )
    return f"a step takes {ms(n['step_ms'])} ms, where {beside} suggests at most {ms(n['most_ms'])}"


def _cliff(finding: Finding) -> str:
    cause = "a shape with no CUDA graph, or a switch to a slower kernel"
    if finding.phase == "idle":
        cause = "a shape with no CUDA graph, since idle time grew most"
    elif finding.phase:
        cause = f"a switch to a slower kernel in {finding.phase}, which grew most"
    return (
        f"Cliff at {_here(finding)}: {_too_slow(finding)}. It is left out of the fit. "
        f"Likely cause, not confirmed: {cause}."
    )


def _suspect_cell(finding: Finding) -> str:
    return (
        f"At {_here(finding)}, {_too_slow(finding)}. That was seen once, so a stall or a busy "
        "machine may have caused it. It is left out of the fit and the advice. Run it again."
    )


def _host_bound(finding: Finding) -> str:
    idle, waiting = finding.numbers["idle_share"], finding.numbers["waiting_share"]
    evidence = [f"is idle for {idle:.0%} of a step"] if idle else []
    if waiting:
        evidence.append(f"waits for the host to launch work in {waiting:.0%} of the steps")
    return (
        f"Host-bound: the device {listing(evidence)}. Step times, and the phases of eager code, "
        "measure the host more than the kernels. Full CUDA graphs or a faster CPU cure this."
    )


def _host_paced(finding: Finding) -> str:
    n, rank = finding.numbers, "" if finding.rank is None else f" of rank {finding.rank}"
    cell = place(finding.batch, None) if finding.k is None else _here(finding)
    return (
        f"The device{rank} has caught up with the host for {ms(n['paced_ms'])} ms of a step "
        f"({n['share']:.0%}){at(cell)}, mostly in {finding.phase}. Either it waits for Python "
        "there, or that code ends by synchronising."
    )


def _throttled(finding: Finding) -> str:
    n = finding.numbers
    evidence = listing(n["reasons"])
    if n["slowed_mhz"]:
        slowest, median, fastest = (f"{mhz:,.0f}" for mhz in n["slowed_mhz"])
        span = " to ".join(dict.fromkeys((slowest, fastest)))
        evidence += (
            f"; {median} MHz against {n['free_mhz']:,.0f}" if n["free_mhz"] else f"; {span} MHz"
        )
    if "lost_share" in n:
        gpu = "The GPU" if finding.rank is None else f"The GPU of rank {finding.rank}"
        lost = f" That took {n['lost_share']:.0%} of its clock." if n["free_mhz"] else ""
        return f"{gpu} was throttled ({evidence}) in {n['share']:.0%} of the decode time.{lost}"
    load = at(place(finding.batch, finding.context))
    shares = listing(f"{share:.0%} of the steps at k = {k}" for k, share in n["shares"].items())
    return (
        f"The GPU was throttled ({evidence}) in {shares}{load}. "
        "The intervals allow for the lost clock. To narrow them, lock the clocks and run again."
    )


def _speculation_loses(finding: Finding) -> str:
    n, most = finding.numbers, (finding.k or 0) + 1
    text = (
        f"Speculation loses at {_here(finding)}: {ms(n['tok_s'])} tok/s against "
        f"{ms(n['plain_tok_s'])} without it."
    )
    if not n["break_even"]:
        return text
    text += f" Breaking even takes an accept_len of {n['break_even']:.2f}"
    if n["break_even"] > most:
        return f"{text}, which is impossible: the most is {most}."
    return f"{text}, and it gets {n['accept_len']:.2f}." if n["accept_len"] else f"{text}."


def _draft_token_cost(finding: Finding) -> str:
    n, phase = finding.numbers, finding.phase or ""
    own_ms, total_ms, waking = n["phases_ms"][phase], n["total_ms"], None
    name = _PHASE_WORDS.get(phase, phase)
    if phase == "other" and n["forward_unsplit"]:
        name = "the forward pass, which wasn't split into phases"
    if n["woken"] and n["each_ms"]:
        waking = f"it wakes {ms(n['woken'])} more per layer, at {ms(n['each_ms'])} ms each"
        waking += ", by the cost model" if n["modelled"] else ""
    evidence = (phase == "experts" and waking) or f"{ms(own_ms)} ms against {ms(total_ms)} in all"
    cost = "cost, idle time aside," if n["idle_aside"] else "cost"
    claim = f"of a draft token's {cost} is {name}: {evidence}."
    if own_ms > 1.05 * total_ms:
        return f"All {claim} Other phases shrink with k."
    text = f"{min(own_ms / total_ms, 1):.0%} {claim}"
    if phase != "experts" and waking and n["phases_ms"]["experts"] > _NOTABLE * total_ms:
        text += f" Another {n['phases_ms']['experts'] / total_ms:.0%} is experts: {waking}."
    return text


def _drafter_headroom(finding: Finding) -> str:
    n = finding.numbers

    def gain(tok_s: float, k: int | None) -> str:
        return f"{ms(tok_s)} tok/s at k = {k} ({tok_s / n['tok_s'] - 1:+.0%})"

    if n["perfect_tok_s"] <= n["tok_s"]:
        return f"Even a perfect drafter would not beat today's {ms(n['tok_s'])} tok/s at these k."
    free = f", and a free one {gain(n['free_tok_s'], n['free_k'])}" if n["free_tok_s"] else ""
    return (
        f"A perfect drafter would give {gain(n['perfect_tok_s'], finding.k)}{free}, against "
        f"today's {ms(n['tok_s'])}."
    )


def _experts_bandwidth(finding: Finding) -> str:
    peak, ends = finding.numbers["peak"], finding.numbers["gb_s"]
    rates = (f"{ms(rate)} GB/s at {where(k, '')} ({rate / peak:.0%})" for k, rate in ends)
    return f"Experts read {listing(rates)}; the GPU's peak is {peak:,.0f}."


SENTENCES: dict[str, Callable[[Finding], str]] = {
    "cliff": _cliff,
    "suspect_cell": _suspect_cell,
    "host_bound": _host_bound,
    "host_paced": _host_paced,
    "throttled": _throttled,
    "speculation_loses": _speculation_loses,
    "draft_token_cost": _draft_token_cost,
    "drafter_headroom": _drafter_headroom,
    "experts_bandwidth": _experts_bandwidth,
}
