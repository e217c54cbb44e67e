"""What the benchmark adds to every vLLM worker, recorded or not. It never imports moeprof."""

import functools
import gc
import itertools
import json
import os
import sys
import time

import torch

from benchmarks.engine.profiled_worker import Profiling
from benchmarks.engine.routed_ids import RoutedIds
from benchmarks.engine.shared_weights import share_weights

_kernels = itertools.count(1)
share_weights()  # vLLM imports this module before it builds the model


def spread_weights(models):
    """Or every token would pick the same experts."""
    torch.manual_seed(0)
    for model in models:
        for name, weight in model.named_parameters():
            if weight.is_floating_point() and weight.dim() > 1:
                weight.data.normal_(std=1 if "embed_tokens" in name else 0.01)
            elif weight.is_floating_point() and "bias" not in name:
                weight.data.fill_(1)


def _remote(method):
    @functools.wraps(method)
    def call(self, *arguments):
        return json.dumps(method(self, *map(json.loads, arguments)))

    return call


class Extension(Profiling, RoutedIds):
    @_remote
    def get_ready(self):
        """Spread the weights, and log each step."""
        drafter = getattr(getattr(self.model_runner, "speculator", None), "model", None)
        spread_weights(filter(None, (drafter, self.get_model())))
        self.logged_steps, self.plans, self.planted = [], [], []
        execute, log, plans = self.execute_model, self.logged_steps.append, self.plans

        def execute_model(schedule):
            tokens, new = schedule.total_num_scheduled_tokens, len(schedule.scheduled_new_reqs)
            cached = sum(schedule.scheduled_cached_reqs.num_computed_tokens)
            log((time.time(), len(schedule.num_scheduled_tokens), tokens, new, cached))
            if plans and time.time() > plans[0][0] and tokens:
                return self.run_planted(plans.pop(0)[1], execute, schedule)
            return execute(schedule)

        self.wrapped_methods = [execute, self.sample_tokens]
        self.execute_model = execute_model
        return os.getpid()

    @_remote
    def take_steps(self):
        """When each step began, with its requests, tokens, new requests and cached tokens."""
        steps = self.logged_steps.copy()
        self.logged_steps.clear()
        return steps

    @_remote
    def has_moeprof(self):
        return "moeprof" in sys.modules

    @_remote
    def free_gib(self):
        return torch.cuda.mem_get_info()[0] / 2**30 if torch.cuda.is_available() else None

    @_remote
    def start_torch_profiler(self):
        self.torch_profiler = torch.profiler.profile()
        self.torch_profiler.start()

    @_remote
    def sample_often(self):
        """So that sampled steps can be compared with their neighbours. No default does this."""
        for rec in sys.modules["moeprof.record.recorder"]._open_recorders:
            rec.tracker.budget.__init__(50)
            for shape in rec.tracker.sampler.shapes.values():
                shape.probability = 0.5

    @_remote
    def pass_an_hour(self):
        """SIMULATES an hour of steps in moeprof's account, which then has its long-run savings."""
        (rec,) = sys.modules["moeprof.record.recorder"]._open_recorders
        rec.tracker.budget.earn(3_600_000, 0, 0)
        rec.tracker.sampler.steps += 3600 * 100

    @_remote
    def count_clones(self):
        """The nodes of each graph that moeprof has kept a clone of."""
        (rec,) = sys.modules["moeprof.record.recorder"]._open_recorders
        return [graph.nodes for graph in rec._graphs._store._graphs] if rec._graphs else []

    @_remote
    def time_hooks(self):
        """From now on, add up the processor time that moeprof's two wrappers add."""
        self.hooks_s = spent_s = [0.0, 0]

        def timed(call, sign):
            def timing(*args):
                began_s = time.thread_time()
                result = call(*args)
                spent_s[0] += sign * (time.thread_time() - began_s)
                spent_s[1] += 1
                return result

            return timing

        for name, wrapper in zip(
            ("execute_model", "sample_tokens"), self.wrapped_methods, strict=True
        ):
            cell = wrapper.__closure__[wrapper.__code__.co_freevars.index("original")]
            cell.cell_contents = timed(cell.cell_contents, -1)
            setattr(self, name, timed(getattr(self, name), 1))

    @_remote
    def take_hooks_us(self):
        return 1e6 * self.hooks_s[0] / (self.hooks_s[1] / 4)

    @_remote
    def plan_stalls(self, plans):
        """Each is a Unix time and the name of one of the functions below."""
        self.garbage = [[] for _ in range(3_000_000)]
        gc.collect()
        self.plans += plans

    @_remote
    def take_planted(self):
        del self.garbage
        return self.planted

    def run_planted(self, name, execute, schedule):
        runner = self.model_runner
        self.planted.append((time.time(), name))
        if name == "sleep_between_steps":
            sleep_between_steps()
            return execute(schedule)
        inner = runner.execute_model

        def stalled(*args, **kwargs):
            del runner.execute_model
            if name != "no_graph":
                globals()[name]()
                return inner(*args, **kwargs)
            runner.cudagraph_manager._graphs_captured = False
            try:
                return inner(*args, **kwargs)
            finally:
                runner.cudagraph_manager._graphs_captured = True

        runner.execute_model = stalled
        return execute(schedule)


def sleep_between_steps():
    time.sleep(0.25)


def sleep_in_a_step():
    time.sleep(0.12)


def collect_garbage():
    gc.collect()


def compile_a_kernel():
    values = torch.zeros(8, device="cuda" if torch.cuda.is_available() else "cpu")
    if values.is_cuda:
        from benchmarks.engine.planted_kernel import planted_kernel

        planted_kernel[(1,)](values, os.getpid() * 1000 + next(_kernels))
    else:
        torch._dynamo.reset()
        torch.compile(planted_function, backend="aot_eager")(values)


def planted_function(values):
    for _ in range(200):
        values = values.sin()
    return values
