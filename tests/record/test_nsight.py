"""Steps and spans as ranges, seen by the real Nsight Compute."""

import csv
import shutil
import subprocess
import sys

import pytest

import moeprof

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("ncu"), reason="needs ncu")]

SERVER = """
import moeprof, torch

values = torch.ones(64, device="cuda")
with moeprof.Recorder("trace.json") as rec:
    torch.cuda.nvtx.range_push("execute")  # the step outlives this range, as in vLLM
    with rec.step(k=4, batch=1):
        with rec.span("experts"):
            values.sin()
        torch.cuda.nvtx.range_pop()
        values.cos()
    values.exp()
"""


def test_each_kernel_lies_in_its_step_and_span_and_the_servers_own_ranges_stay_right(tmp_path):
    command = ["ncu", "--nvtx", "--csv", "--clock-control", "none", "--cache-control", "none"]
    command += ["--metrics", "launch__grid_size", sys.executable, "-c", SERVER]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    if "ERR_NVGPUCTRPERM" in done.stdout:
        pytest.skip("this user may not profile the GPU")
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)

    rows = csv.DictReader(line for line in done.stdout.splitlines() if line.startswith('"'))
    ranges = {
        operation: " ".join(text for column, text in row.items() if "Range" in column)
        for row in rows
        for operation in ("sin", "cos", "exp")
        if f"{operation}_kernel" in row["Kernel Name"]
    }
    names = ("execute", "decode k=4 batch=1", "experts")
    assert {operation: [name in text for name in names] for operation, text in ranges.items()} == {
        "sin": [True, True, True],
        "cos": [False, True, False],
        "exp": [False, False, False],
    }
    (warning,) = moeprof.load(tmp_path / "trace.json").warnings
    assert "Nsight was attached" in warning
