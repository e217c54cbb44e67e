"""`moeprof watch` and a real Prometheus, beside a real vLLM under load."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import psutil
import pytest

import moeprof
from tests.conftest import ROOT
from tests.engines.traces import read_until
from tests.engines.vllm_server import free_port, make_tiny_moe, serve_command, serving

pytestmark = pytest.mark.engine

EXAMPLES = ROOT / "examples" / "monitoring"
FROZEN_S = 0.8


def ask(port, number, stop):
    while not stop.is_set():
        body = {"prompt": "abcd " * (5 + number), "max_tokens": 60 + 30 * number, "temperature": 0}
        url = f"http://127.0.0.1:{port}/v1/completions"
        httpx.post(url, json=body | {"ignore_eos": True}, trust_env=False, timeout=300)


def started(cleanup, *command, **options):
    process = cleanup.enter_context(subprocess.Popen(command, **options))
    cleanup.callback(process.kill)
    return process


def start_prometheus(cleanup, folder, target_port):
    """With the example's configuration. Returns a function that runs a query."""

    def query(expression):
        with suppress(httpx.TransportError, json.JSONDecodeError):
            url = f"http://127.0.0.1:{port}/api/v1/query"
            answer = httpx.get(url, params={"query": expression}, trust_env=False).json()
            values = [float(series["value"][1]) for series in answer["data"]["result"]]
            return [value for value in values if value == value]
        return []

    port, config = free_port(), shutil.copytree(EXAMPLES, folder) / "prometheus.yml"
    config.write_text(config.read_text().replace("9464", str(target_port)).replace(" 5s", " 1s"))
    flags = f"--config.file={config}", f"--web.listen-address=127.0.0.1:{port}"
    # Debian's build would otherwise keep every run's series in one folder of the system's.
    started(cleanup, "prometheus", *flags, f"--storage.tsdb.path={folder / 'data'}", cwd=folder)
    return query


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """The server's traffic, with one freeze of its engine, is over. All else still runs."""
    work = tmp_path_factory.mktemp("live")
    run = SimpleNamespace(folder=work / "traces", query=None)
    port, metrics_port, lines = free_port(), free_port(), work / "watch.txt"
    moeprof_ = sys.executable, "-m", "moeprof"
    command = [*moeprof_, "run", "--output", str(run.folder), "--no-report", "--sample-every", "9"]
    command += ["--prometheus", str(metrics_port), "--"]
    command += serve_command(make_tiny_moe(work / "tiny-moe"), port, 3)
    with ExitStack() as cleanup:
        out = cleanup.enter_context(lines.open("w"))
        started(cleanup, *moeprof_, "watch", run.folder, "--interval", "1", stdout=out)
        if shutil.which("prometheus"):
            run.query = start_prometheus(cleanup, work / "prometheus", metrics_port)
        server = cleanup.enter_context(serving(command, port, work / "server.log"))
        children = psutil.Process(server.pid).children(recursive=True)
        (helper,) = (each for each in children if "moeprof.launch.prometheus" in each.cmdline())
        stop, worker = threading.Event(), helper.ppid()
        with ThreadPoolExecutor(3) as pool, ExitStack() as stopping:
            stopping.callback(stop.set)
            for number in range(3):
                pool.submit(ask, port, number, stop)
            read_until(lines.read_text, lambda text: text.count("accept_len") > 5)
            run.frozen_s = time.time()
            os.kill(worker, signal.SIGSTOP)
            time.sleep(FROZEN_S)
            os.kill(worker, signal.SIGCONT)
            seen = len(lines.read_text())
            run.after = read_until(lambda: lines.read_text()[seen:], lambda t: t.count("tok_s") > 4)
        yield run


def test_watch_shows_the_freeze_as_the_report_does(live):
    stalls = moeprof.load(live.folder).report().stalls
    (frozen,) = (s for s in stalls if 0 < live.frozen_s + 0.4 - s.unix_s < s.duration_ms / 1000)
    assert frozen.duration_ms > 900 * FROZEN_S
    assert f"stall duration_ms={frozen.duration_ms:.0f} cause={frozen.cause}" in live.after


def test_every_query_of_the_dashboard_and_every_metric_of_the_rules_has_data(live):
    if live.query is None:
        pytest.skip("needs prometheus")
    panels = json.loads((EXAMPLES / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries = [q.replace("$job", "moeprof").replace("$__rate_interval", "5m") for q in queries]
    queries += re.findall(r"moeprof_\w+", (EXAMPLES / "alerts.yml").read_text())
    assert len(queries) > 20
    assert read_until(lambda: [q for q in queries if not live.query(q)], lambda q: not q) == []

    def counts():
        report = moeprof.load(live.folder).report()
        mean_ms = live.query("1000 * moeprof_itl_seconds_sum / moeprof_itl_seconds_count")
        ours = [*live.query("sum(moeprof_step_by_kind_seconds_count)"), *mean_ms]
        return ours, pytest.approx([sum(report.steps.values()), report.latency.itl_ms.mean])

    ours, the_reports = read_until(counts, lambda both: both[0] == both[1])
    assert ours == the_reports
    assert live.query("sum(moeprof_stall_seconds_total)")[0] > 0.9 * FROZEN_S
