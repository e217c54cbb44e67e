"""SGLang's own HTTP server, with `sglang_scheduler.Extension` in its scheduler.

python -m benchmarks.engine.sglang_launcher SGLANG_ARGUMENTS...
"""

import sys


def run_scheduler(*args, **kwargs):
    from sglang.srt.managers import scheduler

    from benchmarks.engine.sglang_scheduler import extend

    extend(scheduler.Scheduler)
    scheduler.run_scheduler_process(*args, **kwargs)


def main(words):
    if words[words.index("--device") + 1] == "cpu":
        from tests.engines.programs import sglang_offline

        sglang_offline.ABSENT += ("soundfile",)  # which only the HTTP server imports
        sglang_offline.load_engine()
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    arguments = prepare_server_args(words)
    arguments.resolve_once()
    launch_server(arguments, run_scheduler_process_func=run_scheduler)


if __name__ == "__main__":
    main(sys.argv[1:])
