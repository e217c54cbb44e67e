"""The parts of a report about what requests got: the headline, latency, mean steps and stalls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import astuple

from moeprof.analysis.report_data import Band, Report, Share, TrafficSummary
from moeprof.analysis.stats import NOTABLE
from moeprof.core.phases import PHASES
from moeprof.core.wording import counted, listing, ms
from moeprof.render.documents.blocks import Block, Paragraph, Section, section, table
from moeprof.render.documents.table_entries import figure, fixed, step_time, whole
from moeprof.render.utc_time import iso_utc

_BRIEF_STALLS, _FULL_STALLS = 5, 100
#: Up to this many batch sizes, with no mixed step, are a benchmark's and get a cell each.
_STEADY_BATCHES = 3
_LATENCIES = {"itl_ms": "ITL", "ttft_ms": "TTFT", "tpot_ms": "TPOT", "queue_ms": "queue"}
_TIMES = {"gaps": "between steps", "waiting": "waiting for requests"}
#: For each cause: its name in a sentence, and what to do about it.
_CAUSES = {
    "decode": ("decode steps", ""),
    "prefill": ("prefill", "Cache prefixes, or run prefill on other GPUs."),
    "compile": ("compiling", "Run the shapes that compiled in the warm-up."),
    "gc": ("garbage collection", "Call gc.freeze() after the warm-up."),
    "preemption": ("preemption", "Give the KV cache more memory, or admit fewer requests."),
    "no_graph": ("steps off their CUDA graph", "Capture graphs for those batch sizes."),
    "slow_rank": ("a slow rank", "Look at the rank that the stalls name."),
    "throttle": ("throttling", "Check the GPU's power limit and cooling."),
    "descheduled": ("a descheduled host", "Give the server cores of its own, with no CPU quota."),
    "profiler": ("profiling", "Stop the profiler that the stalls name."),
    "unknown": ("unexplained pauses", "Start from the longest stalls below."),
}
_HOST_BOUND = "Those steps wait for the host, so capture CUDA graphs for larger token counts."


def leading_traffic(report: Report) -> TrafficSummary | None:
    """The traffic, where it is the answer: one setup decoded, and k was not swept."""
    traffic = report.traffic
    if traffic is None or not traffic.itl_by_cause or len(report.setups) > 1:
        return None
    adaptive = any(finding.kind == "adaptive_k" for finding in report.findings)
    replayed = report.recommendation and report.recommendation.replay
    return traffic if adaptive or replayed or len(traffic.ks) < 2 else None


def is_varied(report: Report) -> bool:
    """Whether the load changed so much that no one batch size can stand for it."""
    batches = {cell.batch for cell in report.cells}
    return bool(report.traffic) and (report.steps["mixed"] > 0 or len(batches) > _STEADY_BATCHES)


def headline(
    report: Report, traffic: TrafficSummary, line: Sequence[Block] = ()
) -> Iterator[Block]:
    """`line` says more about where the time went."""
    itl = report.latency.itl_ms
    assert itl is not None
    rate = f"{ms(traffic.tok_s)} tok/s each, with " if traffic.tok_s else ""
    times = f"an ITL of {ms(itl.mean or 0)} ms on average and {ms(itl.p99 or 0)} ms at p99"
    yield Paragraph(f"Requests got {rate}{times}.", strong=True, topic="got")
    mean, tail = _shares(traffic.itl_by_cause), _shares(report.tail)
    if mean != tail:
        went = f"Their time went to {mean}. The slowest 1% of ITL went to {tail}."
        yield Paragraph(went, topic="time")
    yield from line
    if gain := _most_to_gain(report, traffic):
        yield Paragraph(gain, strong=True, topic="change")


def _shares(shares: Sequence[Share]) -> str:
    return listing(f"{_CAUSES[s.cause][0]} ({s.percent:.0f}%)" for s in shares if s.percent >= 1)


def _most_to_gain(report: Report, traffic: TrafficSummary) -> str | None:
    loss = next((share for share in traffic.itl_by_cause if share.cause != "decode"), None)
    # A clock that stays low slows every step alike, so it shows in no cause's share.
    known = (each.numbers for each in report.findings if each.numbers.get("free_mhz"))
    lost = max((numbers.get("lost_share", 0) for numbers in known), default=0)
    if lost > max(NOTABLE, loss.percent / 100 if loss else 0):
        name, remedy = _CAUSES["throttle"]
        gain = f"which slows every step: up to {lost:.0%} of a decode step"
        return f"The most to gain is in {name}, {gain}. {remedy}"
    if loss and loss.percent > 100 * NOTABLE:
        name, remedy = _CAUSES[loss.cause]
        prompts = [band for band in traffic.bands if band.kind in ("mixed", "prefill")]
        if loss.cause == "prefill" and max(prompts, key=lambda band: band.percent).host_bound:
            remedy = _HOST_BOUND
        replay = advice.replay if (advice := report.recommendation) else None
        if loss.cause == "prefill" and advice and advice.larger_graphs:
            remedy = ""  # the advice that follows gives it, with its gain
        elif loss.cause == "prefill" and replay and replay.graph_tokens:
            remedy = (
                f"Capture CUDA graphs for steps of over {round(replay.graph_tokens, -1):,} tokens."
            )
        saving = f"up to {loss.percent:.0f}% of the mean ITL"
        return f"The most to gain is in {name}: {saving}. {remedy}".strip()
    decoding = [band for band in traffic.bands if band.kind == "decode"]
    if _mostly_split(decoding):
        shares = _phase_shares(decoding)
        phase = max(shares, key=shares.__getitem__)
        return f"The most to gain is in the decode step, of which {phase} is {shares[phase]:.0%}."
    return None


def _mostly_split(bands: Sequence[Band]) -> bool:
    """Whether the bands that have phases can speak for all of them."""
    unsplit = sum(band.percent for band in bands if not band.phases_ms)
    return unsplit < NOTABLE * sum(band.percent for band in bands)


def _phase_shares(bands: Sequence[Band]) -> dict[str, float]:
    """Of the time of those bands that have phases."""
    split = [(band.steps, band.phases_ms) for band in bands if band.phases_ms]
    totals = {p: sum(steps * (phases.get(p) or 0) for steps, phases in split) for p in PHASES}
    return {phase: total / sum(totals.values()) for phase, total in totals.items() if total}


def latency_section(report: Report) -> Section:
    rows = [
        (name, *map(figure, astuple(times)))
        for key, name in _LATENCIES.items()
        if (times := getattr(report.latency, key))
    ]
    blocks: list[Block | None] = [
        table(["ms", "mean", "p50", "p90", "p99", "max"], rows, text=["ms"])
    ]
    if report.traffic and (delay_ms := report.traffic.prefill_delay_ms):
        blocks.append(Paragraph(f"A prefill holds up each decoding request by {ms(delay_ms)} ms."))
    requests = report.traffic.requests if report.traffic else 0
    if report.traffic and not requests and report.steps["mixed"]:
        text = "The recording holds no requests, so TTFT and TPOT were not measured."
        rebuilt = report.recommendation and report.recommendation.replay
        blocks.append(Paragraph(text + " The TPOT above is estimated from steps." * bool(rebuilt)))
    title = "Latency" + (f" of {counted(requests, 'request')}" if requests else "")
    return section("latency", title, blocks)


def time_section(report: Report, *, with_steps: bool) -> Section:
    if not (report.traffic and report.time_s and (span_s := sum(report.time_s.values()))):
        return section("time", "", [])
    parts = listing(
        f"{ms(time_s)} s {_TIMES.get(name, f'in {name} steps')}"
        for name, time_s in report.time_s.items()
        if time_s > span_s / 1000
    )
    blocks: list[Block | None] = [Paragraph(f"The server spent {parts}.")]
    if with_steps:
        blocks.append(_band_table(report.traffic.bands))
        if len(report.ranks) > 1:
            blocks.append(Paragraph("These are the phases of one rank, and others may differ."))
        if any(band.host_bound and band.phases_ms for band in report.traffic.bands):
            blocks.append(
                Paragraph("A host-bound step's phases are the host's time, not the GPU's.")
            )
    return section("time", f"Where {ms(span_s)} s went", blocks)


def _band_table(bands: Sequence[Band]) -> Block | None:
    shares = _phase_shares(bands)
    covered = _mostly_split(bands)
    rows: list[list[str | None]] = [
        [
            phase,
            *(step_time((band.phases_ms or {}).get(phase)) for band in bands),
            f"{share:.0%}" if covered else None,
        ]
        for phase, share in shares.items()
    ]
    bound = {True: "yes", False: "no", None: None}
    below: dict[str, list[str | None]] = {
        "step": [step_time(band.step_ms) for band in bands],
        "share of time": [f"{band.percent:.0f}%" for band in bands],
        "accept_len": [fixed(band.accept_len) for band in bands],
        "prefill tokens": [whole(band.prefill_tokens) for band in bands],
        "host-bound": [bound[band.host_bound] for band in bands],
    }
    if not any(band.host_bound for band in bands):
        del below["host-bound"]
    rows += [[name, *row, "" if covered else None] for name, row in below.items() if any(row)]
    header = ["mean ms", *map(_band_name, bands), "all"]
    return table(header, rows, text=["mean ms"], strong_rows=[len(shares)])


def _band_name(band: Band) -> str:
    if band.kind != "decode" or band.batch_from is None:
        return band.kind
    return "batch " + "–".join(map(str, dict.fromkeys((band.batch_from, band.batch_to))))


def stall_section(report: Report, *, brief: bool) -> Section:
    totals = report.traffic.stall_totals if report.traffic else ()
    shown = report.stalls[: _BRIEF_STALLS if brief else _FULL_STALLS]
    ranked = len(report.ranks) > 1
    rows = [
        (
            iso_utc(s.unix_s),
            figure(s.duration_ms),
            whole(s.rank) if ranked else None,
            s.cause,
            s.detail or None,
        )
        for s in shown
    ]
    header = ["began", "ms", "rank", "cause", "detail"]
    blocks: list[Block | None] = [table(header, rows, text=["began", "cause", "detail"])]
    if (count := sum(total.stalls for total in totals)) > len(shown):
        lost = listing(f"{t.stalls:,} {t.cause} ({ms(t.excess_ms)} ms)" for t in totals)
        blocks.append(Paragraph(f"These are the longest of {count:,}. With the time lost: {lost}."))
    return section("stalls", "Stalls", blocks)
