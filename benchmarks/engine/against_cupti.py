"""Each phase's share of a decode step in a recording, against CUPTI's on a server like it."""

import time

import numpy as np

import moeprof
from benchmarks.engine.runs import load_between
from moeprof.core.phases import DECODE, PHASE_INDEX, PHASES

BATCHES, PROMPT_TOKENS, OUTPUT_TOKENS, REPEATS = (1, 8), 200, 64, 3
#: The profiler slows the host, so shares leave out the time in which the GPU waits for the host.
WORK = [index for phase, index in PHASE_INDEX.items() if phase != "idle"]


def measure(recorded, control):
    """Run it last on both: `recorded` samples often afterwards, and CUPTI stays in `control`."""

    def play(server):
        for batch in BATCHES:
            server.play([(0, PROMPT_TOKENS, OUTPUT_TOKENS)] * batch)

    play(recorded), play(control)  # the first use of a size can compile a kernel
    recorded.call("sample_often")
    began_s = time.time()
    for _ in range(REPEATS):
        play(recorded)
    ended_s = time.time()
    control.call("start_profile")
    play(control)
    control.call("save_profile", str(control.folder / "cupti"))
    folders = {"recorded": recorded.folder.name, "control": control.folder.name}
    return folders | {"began_unix_s": began_s, "ended_unix_s": ended_s}


def summarise(folder, result):
    times_s = result["began_unix_s"], result["ended_unix_s"]
    ours = load_between(folder / result["recorded"] / "trace", *times_s)
    theirs = moeprof.load(folder / result["control"] / "cupti")
    for batch in BATCHES:
        (own_ms, samples), (cupti_ms, steps) = (_phases_ms(each, batch) for each in (ours, theirs))
        own, cupti = (100 * ms / ms.sum() for ms in (own_ms, cupti_ms))
        print(f"batch {batch}: {samples} samples against {steps} steps under CUPTI")
        for at, index in enumerate(WORK):
            if own_ms[at] or cupti_ms[at]:
                print(
                    f"  {PHASES[index]:10} {own_ms[at]:.3f} ms, {own[at]:4.1f}% against "
                    f"{cupti_ms[at]:.3f} ms, {cupti[at]:4.1f}% ({own[at] - cupti[at]:+.1f} points)"
                )
        print(f"  the largest difference is {abs(own - cupti).max():.1f} points")


def _phases_ms(profile, batch):
    steps = profile.tracks[0].steps
    rows = steps.split & (steps.kind == DECODE) & (steps.batch == batch) & ~steps.untimed
    work_ms = np.nan_to_num(steps.phases_at(rows)) - steps.take(rows).paced_ms
    return np.median(work_ms, axis=0)[WORK], rows.sum()
