"""What vLLM and SGLang call at start-up, in each of their processes.

Switched off, these do nothing. Switched on, they wait for the engine to import the module that
they patch, so a process that runs no model pays nothing.
"""

import functools
from collections.abc import Callable
from types import ModuleType

from moeprof.launch import settings


def vllm() -> None:
    if settings.output_folder():
        _when_imported("vllm.v1.worker.worker_base", _vllm_worker)
        _when_imported("vllm.envs", _vllm_variables)
        _when_imported("vllm.v1.core.sched.scheduler", _vllm_scheduler)


def sglang() -> None:
    if settings.output_folder():
        _when_imported("sglang.srt.managers.scheduler", _sglang_scheduler)
        _when_imported("sglang.srt.entrypoints.engine", _sglang_engine)
        _when_imported("sglang.srt.observability.req_time_stats", _sglang_statistics)


@functools.cache  # an engine may call its plugins again, in a process that it forked
def _when_imported(name: str, install: Callable[[ModuleType], None]) -> None:
    from moeprof.launch.startup import start
    from moeprof.record.hooks.imports import when_imported

    start()
    when_imported(name, install)


def _vllm_worker(module: ModuleType) -> None:
    from moeprof.engines.vllm import worker
    from moeprof.launch.output_folder import open_recorder

    worker.install(module, open_recorder, new_run_per_k=settings.live_k())


def _vllm_variables(module: ModuleType) -> None:
    from moeprof.engines.vllm import compile_cache

    compile_cache.install(module, settings.users_values())


def _vllm_scheduler(module: ModuleType) -> None:
    from moeprof.engines.vllm import live_k, vllm_requests

    vllm_requests.install(module)
    if settings.live_k() and (folder := settings.output_folder()):
        live_k.install(module, folder)


def _sglang_scheduler(module: ModuleType) -> None:
    from moeprof.engines.sglang import scheduler
    from moeprof.launch.output_folder import open_recorder

    scheduler.install(module, open_recorder)


def _sglang_engine(module: ModuleType) -> None:
    from moeprof.engines.sglang import engine

    engine.install(module)


def _sglang_statistics(module: ModuleType) -> None:
    from moeprof.engines.sglang import arrivals

    arrivals.install(module)
