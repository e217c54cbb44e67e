"""Stalls planted in a real SGLang on the CPU, against the causes that its report gives them.

Afterwards, the report's latencies are compared with those of streaming clients. SGLang's overlap
scheduling is on, so it sends a step's tokens only once it has run the next one.

.venv-engines/bin/python -m benchmarks.engine.sglang_stalls [--repeats 7] [--output FOLDER]

scripts/test-engines makes that environment. On a busy machine the scheduler really does wait for
a core, so stalls that nobody planted are to be expected there.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.engine.against_clients import _judge_planted, compare_latencies
from benchmarks.engine.runs import load_between
from benchmarks.engine.sglang_servers import cpu_settings
from tests.engines.offline import run_alone
from tests.engines.vllm_server import make_tiny_moe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7, help="of each of six kinds of stall")
    parser.add_argument("--output", type=Path, help="a new folder for the trace and the log")
    args = parser.parse_args()
    work = (args.output or Path(tempfile.mkdtemp())).resolve()
    environment = cpu_settings() | {
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{work / 'store'}",
    }
    launcher = [sys.executable, "-m", "moeprof", "run", "--output", work / "out", "--no-report"]
    script, model = Path(__file__).with_name("sglang_planter.py"), make_tiny_moe(work / "model")
    result = run_alone(script, model, {"repeats": args.repeats}, environment, work, launcher)

    def stalls_within(*times_s):
        return load_between(work / "out", *times_s).report().stalls

    began_s, ended_s = result["undisturbed"]
    found = stalls_within(began_s, ended_s)
    print(f"stalls in {ended_s - began_s:.0f} undisturbed seconds: {len(found)}")
    print(f"  the scheduler waited {result['waited_s']:.2f} s of them for a core")
    for stall in found[:10]:
        print(f"  {stall}")
    # A report lists only its 1,000 longest stalls, and a busy machine makes more.
    starts_s = range(int(ended_s), int(result["planted"][-1][0]) + 1, 15)
    stalls = {stall for at_s in starts_s for stall in stalls_within(at_s - 2, at_s + 17)}
    _judge_planted(result["planted"], stalls)
    print(f"latencies of {len(result['streamed']['seen'])} streamed requests:")
    compare_latencies(work / "out", result["streamed"], result["streamed"]["seen"])


if __name__ == "__main__":
    main()
