"""What the benchmark adds to every SGLang scheduler, recorded or not. It never imports moeprof."""

import json
import os
import sys
import time
import traceback
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.engine import worker  # from now on, layers share their weights


def extend(scheduler_class):
    """Call it before the scheduler is built."""
    from sglang.srt.managers.io_struct import SetInternalStateReqOutput

    capture, run_batch = scheduler_class.init_all_cuda_graphs, scheduler_class.run_batch
    extension = Extension()
    log = extension.logged_steps.append

    def spread_and_capture(scheduler):
        extension.scheduler = scheduler
        drafter = scheduler.draft_worker.draft_worker.draft_runner.model
        worker.spread_weights([drafter, scheduler.tp_worker.model_runner.model])
        return capture(scheduler)

    def logged_run_batch(scheduler, batch, *args, **kwargs):
        size = len(batch.reqs)
        log((time.time(), size, size, 0 if batch.forward_mode.is_decode() else size, 0))
        return run_batch(scheduler, batch, *args, **kwargs)

    def answer(scheduler, request):
        """SGLang passes a name in and a flag out, so the name is the call and a file the answer."""
        (call,) = request.server_args
        path, method, arguments = json.loads(call)
        try:
            found = {"result": getattr(extension, method)(*arguments)}
        except Exception:
            found = {"error": traceback.format_exc()}
        Path(path).write_text(json.dumps(found))
        return SetInternalStateReqOutput(updated=True)

    scheduler_class.init_all_cuda_graphs = spread_and_capture
    scheduler_class.run_batch = logged_run_batch
    scheduler_class.set_internal_state = answer


class Extension:
    """Its methods run on the scheduler's thread, between steps."""

    def __init__(self):
        self.scheduler, self.logged_steps = None, []

    def get_ready(self):
        return os.getpid()

    def describe(self):
        scheduler, on_gpu = self.scheduler, torch.cuda.is_available()
        runner = scheduler.tp_worker.model_runner
        weights_bytes = {weight.data_ptr(): weight.nbytes for weight in runner.model.parameters()}
        return {
            "loaded_moeprof": "moeprof" in sys.modules,
            "records": "moeprof.record.recorder" in sys.modules,
            "overlaps": scheduler.enable_skip_finishing_decode,  # which only that loop sets
            "graph_batches": list(getattr(runner.decode_cuda_graph_runner, "capture_bs", ())),
            "cache_tokens": runner.token_to_kv_pool.size,
            "weights_gib": sum(weights_bytes.values()) / 2**30,
            "reserved_gib": torch.cuda.memory_reserved() / 2**30 if on_gpu else None,
            "free_gib": torch.cuda.mem_get_info()[0] / 2**30 if on_gpu else None,
        }

    def take_steps(self):
        """In the columns of `worker.Extension.take_steps`. Tokens are not counted."""
        steps = self.logged_steps.copy()
        self.logged_steps.clear()
        return steps

    def own_counts(self):
        """What SGLang has counted so far. None while a step is yet to be counted."""
        if not self.scheduler.is_fully_idle():
            return None
        meter = self.scheduler.metrics_reporter
        verified = meter.spec_total_num_forward_ct + meter.spec_num_forward_ct
        tokens = meter.spec_total_num_accept_tokens + meter.spec_num_accept_tokens
        steps = self.scheduler.forward_ct
        return {"steps": steps, "verified": verified, "accepted": tokens - verified}

    def sample_often(self):
        worker.Extension().sample_often()

    def start_profile(self):
        """SGLang's own ranges mark the steps and the drafter. This adds one for the sampler."""
        target, drafter = self.scheduler.tp_worker, self.scheduler.draft_worker
        forward, verify, sampling = target.forward_batch_generation, drafter.verify, ExitStack()

        def forward_then_open(*args, **kwargs):
            result = forward(*args, **kwargs)
            if kwargs.get("is_verify"):
                sampling.enter_context(torch.profiler.record_function("sample"))
            return result

        def verify_then_close(*args, **kwargs):
            with sampling:
                return verify(*args, **kwargs)

        self.profiled = ExitStack()
        enter = self.profiled.enter_context
        enter(patch.object(target, "forward_batch_generation", forward_then_open))
        enter(patch.object(drafter, "verify", verify_then_close))
        self.profiler = enter(torch.profiler.profile())

    def save_profile(self, folder):
        self.profiled.close()
        Path(folder).mkdir(exist_ok=True)
        self.profiler.export_chrome_trace(str(Path(folder, "rank0.json.gz")))
