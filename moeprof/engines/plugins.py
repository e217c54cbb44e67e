"""What vLLM and SGLang call at start-up, in each of their processes.

Switched off, these do nothing. Switched on, they wait for the engine to import the module that
they patch, so a process that runs no model pays nothing.
"""

from moeprof.engines import settings
from moeprof.engines.startup import install_when_imported, start


def vllm() -> None:
    if settings.output_folder():
        start()
        install_when_imported("vllm.v1.worker.worker_base", "moeprof.engines.vllm.worker")
        install_when_imported("vllm.envs", "moeprof.engines.vllm.compile_cache")
        if settings.live_k():
            install_when_imported("vllm.v1.core.sched.scheduler", "moeprof.engines.vllm.live_k")


def sglang() -> None:
    if settings.output_folder():
        start()
        install_when_imported("sglang.srt.managers.scheduler", "moeprof.engines.sglang.scheduler")
        install_when_imported("sglang.srt.entrypoints.engine", "moeprof.engines.sglang.engine")
