import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")
jupyter_client = pytest.importorskip("jupyter_client")
run_sync = pytest.importorskip("jupyter_core.utils").run_sync


def read(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def text_of(notebook):
    shown = (each.get("text") or each.data["text/plain"] for each in outputs(notebook))
    return "\n".join(shown)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """A real kernel of this Python. It is shared, since its imports take most of the time."""
    folder = tmp_path_factory.mktemp("kernel")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("PYTHONPATH", str(ROOT / "tests" / "quick_start"), prepend=os.pathsep)
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "TMPDIR"):
            patch.setenv(name, str(folder))
        patch.setenv("OMP_NUM_THREADS", "1")
        manager = jupyter_client.AsyncKernelManager()
        run_sync(manager.start_kernel)(cwd=folder)
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.fixture
def execute(kernel, tmp_path):
    def run(name, **smaller):
        """`smaller` gives other numbers to the notebook's keyword arguments of those names."""
        notebook = read(name)
        for keyword, number in smaller.items():
            cell = next(cell for cell in notebook.cells if f"{keyword}=" in cell.source)
            cell.source = re.sub(rf"(?<={keyword}=)\d+", str(number), cell.source, count=1)
        afresh = f"%reset -f\n__import__('os').chdir({str(tmp_path)!r})"
        notebook.cells.insert(0, nbformat.v4.new_code_cell(afresh))
        client = nbclient.NotebookClient(notebook, km=kernel, startup_timeout=200)
        try:
            return client.execute()
        finally:
            client.kc.stop_channels()

    return run


def test_the_kimi_notebook_recovers_the_published_line(execute):
    text = text_of(execute("kimi"))
    assert "base            6.60 ms\nper draft token 0.393 ms\nspeculation     8.6 ms" in text
    assert "B is faster in 4 of 4 cells." in text
    assert "SGLang 0.62 ms per draft token" in text


def test_the_walk_from_a_model_ends_in_a_choice_of_k(execute):
    pytest.importorskip("transformers")
    notebook = execute("choose_k", num_hidden_layers=2, tokens=12)
    assert re.search(r"Run k = [0124]\. ", text_of(notebook))
    kinds = {kind for output in outputs(notebook) for kind in output.get("data", ())}
    assert {"text/html", "image/png"} <= kinds


def test_the_walk_from_a_spike_ends_in_a_setting(execute, tmp_path):
    pytest.importorskip("pandas")
    shutil.copy(ROOT / "notebooks" / "vllm_traffic.json.gz", tmp_path)
    text = text_of(execute("chase_a_spike"))
    assert "1,237 ms  compile  fused_moe_kernel" in text
    assert "The most to gain is in compiling" in text
    assert re.search(r"slowest 1% +prefill 8\d%", text)
    assert re.search(r'"method": "eagle3", "num_speculative_tokens": [4-7]', text)


@pytest.mark.parametrize("name", ["kimi", "choose_k", "chase_a_spike"])
def test_a_notebook_is_stored_with_outputs_and_no_machines_paths(name):
    notebook = read(name)
    assert re.search("moeprof (report|advise)", text_of(notebook))
    assert not any(output.get("name") == "stderr" for output in outputs(notebook))
    sources = "\n".join(cell.source for cell in notebook.cells)
    assert not re.search(r"(?<![\w./])/\w+/|site-packages", sources + text_of(notebook))
