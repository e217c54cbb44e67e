"""A simulated server with continuous batching, under Poisson arrivals of varied lengths."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from moeprof.core.phases import DECODE, MIXED, PREFILL
from moeprof.core.profile import Track
from moeprof.core.setup import Setup
from moeprof.core.steps import Steps
from moeprof.core.traffic import Labels, Requests, Traffic


@dataclass(frozen=True)
class Server:
    requests_per_s: float = 5
    prompt_tokens: float = 800
    k: int = 3
    #: Factors on the time of decoding, on that of prefill, and on the drafts' acceptance.
    decode: float = 1
    prefill: float = 1
    acceptance: float = 1
    #: The share of steps that take `hiccup_ms` longer.
    hiccups: float = 0
    hiccup_ms: float = 15
    #: The standard deviation of a whole run's pace.
    run_noise: float = 0.01
    #: The share of a mixed step that goes by before the tokens of the step before it are sent.
    holding: float = 0.3


def serve(server: Server, seconds: float, seed: Any) -> tuple[dict[str, Any], Requests]:
    """The steps' columns, and the requests. A slower server has larger batches, as a real one has.

    Steps scatter by 3%, the pace wanders by 1%, and about once a minute a step stalls.
    """
    rng, k = np.random.default_rng(seed), server.k
    pace = rng.normal(1, server.run_noise)
    segments, ended = [], []
    #: For each request: steps left, context, chance of a draft, tokens a step, and its row.
    running: list[list[Any]] = []
    now_ms, due_ms = 0.0, 0.0
    while now_ms < 1000 * seconds:
        wait_ms = 0 if running else max(due_ms - now_ms, 0)
        now_ms += wait_ms
        batch = len(running)
        _, cached, chance, tokens = (sum(each[i] for each in running) for i in range(4))
        step_ms = 3 + 0.15 * k + 0.45 * (batch * (k + 1)) ** 0.7 + 4e-5 * cached
        step_ms *= server.decode * pace
        kind, count, prompt = DECODE, 1, np.nan
        if due_ms <= now_ms + 1e-6:
            kind = MIXED if running else PREFILL
            prompt = round(server.prompt_tokens * rng.uniform(0.2, 1.8))
            step_ms += server.prefill * pace * (12 + 0.02 * prompt)
        else:
            count = min(*(each[0] for each in running), int((due_ms - now_ms) / step_ms) + 1)
        means = np.array([cached, chance, tokens]) / max(batch, 1)
        segments.append((count, kind, step_ms, batch, prompt, wait_ms, *means))
        began_ms, now_ms = now_ms, now_ms + count * (step_ms + server.hiccup_ms * server.hiccups)
        for each in running:
            each[0] -= count
            each[1] += count * each[3]
        ended += [(*each[4], now_ms) for each in running if each[0] <= 0]
        running = [each for each in running if each[0] > 0]
        if kind != DECODE:
            chance, reply = server.acceptance * rng.beta(21, 9), round(rng.uniform(60, 540))
            tokens = (1 - chance ** (k + 1)) / (1 - chance)
            row = due_ms, began_ms - due_ms, now_ms - due_ms, prompt, reply
            running.append([round(reply / tokens), prompt, chance, tokens, row])
            due_ms += rng.exponential(1000 / server.requests_per_s)

    table = np.array(segments)
    counts = table[:, 0].astype(int)
    kind, step_ms, decoding, prompt, wait_ms, context, _, tokens = table[:, 1:].repeat(counts, 0).T
    size = len(kind)
    wander = np.interp(
        np.arange(size), np.arange(0, size, 500), rng.normal(1, 0.01, -(-size // 500))
    )
    step_ms = step_ms * wander * rng.lognormal(0, 0.03, size)
    step_ms += server.hiccup_ms * (rng.random(size) < server.hiccups)
    step_ms += rng.exponential(200, size) * (rng.random(size) < 1e-4)
    drafts = (decoding * k).astype(int)
    steps = {
        "kind": kind.astype(np.int8),
        "start_ms": np.cumsum(step_ms + wait_ms) - step_ms,
        "step_ms": step_ms,
        "batch": decoding + (kind != DECODE),
        "context": np.where(kind == PREFILL, prompt, context),
        "accepted": rng.binomial(drafts, ((tokens - 1) / max(k, 1)).clip(0)),
        "waits": np.append(wait_ms[1:] > 0, False).astype(float),
        "prefill_tokens": prompt,
        "decoding": np.where(kind == DECODE, np.nan, decoding),
    }
    held_ms = np.append((server.holding * step_ms * (kind == MIXED))[1:], 0)
    steps["output_delay_ms"] = (held_ms + rng.exponential(0.1, size)).round(2)
    arrived_ms, queue_ms, first_ms, prompts, replies, end_ms = np.array(ended).T
    times = arrived_ms / 1000, queue_ms, first_ms, end_ms - arrived_ms
    return steps, Requests(*times, prompts, replies, np.zeros(len(ended)))


def simulated_track(server: Server, seconds: float, seed: Any) -> Track:
    """As the reader of a recording would give it."""
    steps, requests = serve(server, seconds, seed)
    count, accepted = len(steps["kind"]), steps.pop("accepted")
    labels = [steps.pop(name) for name in ("waits", "prefill_tokens", "decoding")]
    accept_len = np.where(steps["kind"] == DECODE, 1 + accepted / steps["batch"], np.nan)
    return Track(
        source=f"{seed}.json",
        format="moeprof trace",
        run=str(seed),
        setup=Setup(clock="cuda", simulated=True),
        steps=Steps.of(count, k=server.k, configured_k=server.k, accept_len=accept_len, **steps),
        traffic=Traffic(
            Labels(np.arange(count), *labels, np.ones(count)), requests, (), *np.zeros((2, 1))
        ),
    )
