"""Steady batches on a server at any k, which a prediction from one recording is judged against."""

import csv

import numpy as np

from benchmarks.engine import cost
from benchmarks.engine.servers import acceptance

#: Batch size and prompt tokens.
CELLS = (*((batch, 500) for batch in (1, 2, 3, 4, 8, 12, 16, 24)), (1, 10_000), (4, 4000))
STEPS = 75
#: Triton compiles the experts' kernel anew for each range of tokens, and for odd and even counts.
WARM_PROMPTS = [round(16 * 1.5**power) + odd for power in range(12) for odd in (0, 1)]


def warm(server):
    for prompt_tokens in WARM_PROMPTS:
        server.play([(0, prompt_tokens, 2)])


def measure(server, scale=1.0):
    """Each cell's row from the faster of two passes, since a busy host can slow a whole cell."""
    passes = zip(_one_pass(server, scale), _one_pass(server, scale), strict=True)
    return [min(rows, key=lambda row: row["step_ms"]) for rows in passes]


def _one_pass(server, scale):
    """A tenth of a cell's steps is left out at each end, with any compile."""
    rows, tokens = [], round(STEPS * (1 + sum(acceptance(server.k))))
    cost.burst(server, 2)
    for batch, prompt_tokens in CELLS[: round(len(CELLS) * scale)]:
        steps_ms, contexts = cost.steady_steps(server, batch, round(prompt_tokens * scale), tokens)
        cut = len(steps_ms) // 10
        step_ms = np.sort(steps_ms)[cut : len(steps_ms) - cut].mean()
        cell = {"k": server.k, "batch": batch, "context": round(contexts.mean())}
        rows.append(cell | {"step_ms": round(step_ms, 3)})
    return rows


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
