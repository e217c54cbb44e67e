"""One recorded server under mixed traffic, then a new load, planted stalls and many samples."""

import os
import shutil
import signal
import time

from benchmarks.engine import cost
from benchmarks.engine.servers import mixed_traffic

IN_THE_WORKER = (
    *("sleep_between_steps", "sleep_in_a_step", "collect_garbage", "compile_a_kernel", "no_graph"),
)
FROM_OUTSIDE = ("freeze", "preempt")
STALLS_OF_EACH, STALL_EVERY_S = 6, 0.7
#: Sizes that the mixed traffic before them seldom reaches.
LATER_BATCHES = (26, 28, 30, 32)


def parts(server, scale):
    """Yields each part's name, and what runs it. `scale` shortens and thins the traffic."""

    def part(name, work):
        def timed():
            began_s, result = time.time(), work()
            return {"began_unix_s": began_s, "ended_unix_s": time.time(), "result": result}

        return name, timed

    traffic = mixed_traffic(40 * scale, 10 * scale)

    def mixed():
        seen = server.play(traffic)
        time.sleep(1)  # for the last steps to be written
        shutil.copytree(server.folder / "trace", server.folder / "mixed")
        return seen

    def later():
        server.call("pass_an_hour")
        return [cost.burst(server, size) for size in LATER_BATCHES]

    yield part("mixed", mixed)
    # Another process's use of the GPU can end a slowdown of the driver's, so this comes first.
    yield part("straight_after", lambda: [cost.burst(server, size) for size in cost.BATCHES])
    yield part("mixed_again", lambda: server.play(traffic))
    steady = [(n * 2, 200, round(1600 * scale)) for n in range(round(6 * scale))]
    yield part("steady", lambda: server.play(steady))
    yield part("later", later)
    yield part("stalls", lambda: _with_stalls(server, round(STALLS_OF_EACH * scale)))


def measure_hooks(server):
    """Per step at batch 1. It includes the benchmark's own wrappers, and any sample."""
    server.call("time_hooks")
    cost.burst(server, 1, tokens=900)
    return server.call("take_hooks_us")


def measure_sampled_steps(server, scale=1.0):
    """Prompts that run in piecewise graphs, and longer ones that run eagerly, beside decoding."""
    server.call("sample_often")
    began_s = time.time()
    prompts = [(0.2 + 0.12 * n, (100, 600)[n % 2], 1) for n in range(round(100 * scale))]
    server.play([(0, 100, round(2500 * scale))] * 2 + prompts)
    return {"began_unix_s": began_s, "ended_unix_s": time.time()}


def _with_stalls(server, repeats):
    """Returns each stall's Unix time and name."""
    names = [name for name in IN_THE_WORKER if name != "no_graph" or not server.on_cpu]
    names, planted = [*names, *FROM_OUTSIDE] * repeats, []
    server.call("plan_stalls", [])
    first_s = time.time() + 2
    plans = [(first_s + STALL_EVERY_S * at, name) for at, name in enumerate(names)]
    server.call("plan_stalls", [plan for plan in plans if plan[1] in IN_THE_WORKER])

    def from_outside():
        for at_s, name in (plan for plan in plans if plan[1] in FROM_OUTSIDE):
            time.sleep(max(at_s - time.time(), 0))
            planted.append((time.time(), name))
            if name == "freeze":
                os.kill(server.pid, signal.SIGSTOP)
                time.sleep(0.3)
                os.kill(server.pid, signal.SIGCONT)
            else:
                server.post("/reset_prefix_cache", params={"reset_running_requests": "true"})
        time.sleep(1.5)

    # Requests overlap, so that some are always running and none grows long.
    seconds = int(plans[-1][0] - time.time()) + 2
    server.play([(2 * n, 50, 1800) for n in range(seconds // 2 + 1)], meanwhile=from_outside)
    return sorted([*planted, *map(tuple, server.call("take_planted"))])
