"""The server of sglang_stalls.py: SGLang's Engine under steady load, with stalls planted in it."""

import asyncio
import gc
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

from benchmarks.engine import worker
from tests.engines.programs.sglang_offline import load_engine

NAMES = (
    *("sleep_between_steps", "sleep_in_a_step", "collect_garbage", "compile_a_kernel"),
    *("preempt", "freeze"),
)
WARM_S, UNDISTURBED_S, STALL_EVERY_S, FREEZE_S = 10, 30, 0.7, 0.3
CLIENTS, STREAMED_S = 3, 40
# The scheduler is forked from this process, and so shares these.
ordered, planted_s, scheduler_pid = (multiprocessing.RawValue(kind, -1) for kind in "idi")


def due(*names):
    if ordered.value < 0 or (name := NAMES[ordered.value]) not in names:
        return None
    ordered.value, planted_s.value = -1, time.time()
    return name


def plant(owner, method, *names):
    original = getattr(owner, method)

    def stalled(*args, **kwargs):
        scheduler_pid.value = os.getpid()
        if (name := due(*names)) == "preempt":
            return False  # the KV cache is full
        if name:
            getattr(worker, name)()
        return original(*args, **kwargs)

    setattr(owner, method, stalled)


def waited_s():
    """How long the scheduler has been ready to run with no core for it, by the kernel's count."""
    return int(Path(f"/proc/{scheduler_pid.value}/schedstat").read_text().split()[1]) / 1e9


async def stream(engine):
    """Clients time each token, while others' prompts of varied length are read."""

    async def client(draw):
        while time.time() < began_s + STREAMED_S:
            tokens, sent_s = draw.randint(10, 60), time.perf_counter()
            options = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
            prompt = draw.randbytes(draw.randint(10, 700)).hex()
            chunks = await engine.async_generate(prompt, options, stream=True)
            chunks_ms = [1000 * (time.perf_counter() - sent_s) async for _ in chunks]
            seen.append({"chunks_ms": chunks_ms, "output_tokens": tokens})

    began_s, seen = time.time(), []
    await asyncio.gather(*(client(random.Random(number)) for number in range(CLIENTS)))
    return {"began_unix_s": began_s, "ended_unix_s": time.time(), "seen": seen}


async def disturb(engine, repeats):
    async def client(tokens):
        options = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        while not finished:
            await engine.async_generate(f"{time.time():.6f}"[::-1], options)

    finished, planted = False, []
    clients = asyncio.gather(*(client(150 + 37 * number) for number in range(CLIENTS)))
    await asyncio.sleep(WARM_S)
    began_s, before_s = time.time(), waited_s()
    await asyncio.sleep(UNDISTURBED_S)
    undisturbed = {"undisturbed": (began_s, time.time()), "waited_s": waited_s() - before_s}
    for name in NAMES * repeats:
        await asyncio.sleep(STALL_EVERY_S)
        ordered.value = NAMES.index(name)
        if due("freeze"):
            os.kill(scheduler_pid.value, signal.SIGSTOP)
            time.sleep(FREEZE_S)
            os.kill(scheduler_pid.value, signal.SIGCONT)
        while ordered.value >= 0:
            await asyncio.sleep(0.01)
        planted.append((planted_s.value, name))
        await asyncio.sleep(2 * (name == "compile_a_kernel"))
    finished = True
    await clients
    return undisturbed | {"planted": planted}


def main(model, options, result):
    make_engine = load_engine()
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner

    plant(Scheduler, "get_next_batch_to_run", "sleep_between_steps")
    plant(ModelRunner, "forward", "sleep_in_a_step", "collect_garbage", "compile_a_kernel")
    plant(ScheduleBatch, "check_decode_mem", "preempt")
    engine = make_engine(
        model_path=model,
        device="cpu",
        dtype="float32",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        grammar_backend="none",
        disable_cuda_graph=True,
        host="127.0.0.1",
        context_length=2048,
        max_total_tokens=8192,
        max_running_requests=4,
        mem_fraction_static=0.9,
    )
    gc.freeze()
    found = engine.loop.run_until_complete(disturb(engine, **json.loads(options)))
    found["streamed"] = engine.loop.run_until_complete(stream(engine))
    engine.shutdown()
    Path(result).write_text(json.dumps(found))
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
