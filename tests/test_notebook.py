"""The IPython extension, in a real kernel."""

import os
import re
import sys
from dataclasses import dataclass, field

import pytest
from support import python_path, why_no_cuda

from memotable.run.commands import main

manager = pytest.importorskip("jupyter_client.manager")
pytest.importorskip("ipykernel")

# This stands for a hooked library's call, which needs a GPU.
COPY = """
import numpy as np, memotable
from memotable.diagnostics.traffic import Reason, traffic
scope = {"__package__": "torch", "traffic": traffic, "Reason": Reason}
exec("def copy(): traffic.call_site('torch', 'upload').add(1 << 22, 0.001, 0, Reason.NEW)", scope)
copy = scope["copy"]
"""


@dataclass
class Cell:
    number: int = 0
    error: str | None = None
    result: str | None = None
    text: str = ""  # This has the streams, the displays and the traceback.
    pages: list[str] = field(default_factory=list)

    def take(self, message):
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            self.text += content["text"]
        elif kind == "execute_result":
            self.result = content["data"]["text/plain"]
        elif kind == "display_data":
            self.text += content["data"]["text/plain"]
            self.pages.append(content["data"]["text/html"])
        elif kind == "error":
            self.text += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    kernel = manager.KernelManager(transport="ipc", connection_file=str(folder / "kernel.json"))
    kernel.kernel_spec.argv[0] = sys.executable
    path = python_path()
    kernel.start_kernel(env=os.environ | {"PYTHONPATH": path, "IPYTHONDIR": str(folder)})
    client = kernel.client()
    client.start_channels()
    try:
        client.wait_for_ready(120)
        yield client
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@pytest.fixture
def run(client):
    def run(code):
        cell = Cell()
        options = {"output_hook": cell.take, "timeout": 120, "stop_on_error": False}
        reply = client.execute_interactive(code, **options)["content"]
        cell.number, cell.error = reply["execution_count"], reply.get("ename")
        return cell

    loaded = run("%reset -f\n%reload_ext memotable" + COPY)
    assert (loaded.error, loaded.text) == (None, "")
    return run


def test_loading_starts_no_backend(run):
    """This comes first, while the kernel is new."""
    assert run("memotable.cuda.backends.started_default()").result == "False"


def test_the_magic_shows_the_cells_transfers_and_what_it_left(run):
    run("old = [memotable.asarray(np.ones(1 << 20))]\ncopy()")
    cell = run(
        "%%memotable\n\nx = np.ones(1 << 17)\nkept = [memotable.asarray(x) for _ in range(40)]\n"
        "for _ in range(3):\n    copy()"
    )
    assert cell.error is None
    assert re.match(r"Copied 12\.0 MiB up in 3\.0 ms .*\nCopying took .* of the cell", cell.text)
    assert re.search(
        rf"3 +12\.0 MiB +\S+ GB/s +0 B +torch upload +In\[{cell.number}\]:6\n", cell.text
    )
    assert re.search(r"40\.0 MiB .*\bkept\b", cell.text)
    assert not re.search(r"\bold\b", cell.text)
    [page] = cell.pages
    assert "kept" in page


def test_the_cell_runs_as_it_would_without_the_magic(run):
    cell = run("%%memotable\nfolder = %pwd\nn = 6\nn * 7")
    assert (cell.result, run(f"n, Out[{cell.number}], type(folder)").result) == (
        "42",
        "(6, 42, str)",
    )
    assert run("%%memotable\nn * 7;").result is None
    assert run("%%memotable\nfor i in range(3): i").result is None
    assert run("%%memotable\n# nothing").error is None


def test_small_copies_are_recorded_only_during_the_cell(run):
    assert run("%%memotable\ntraffic.profiling").result == "True"
    assert run("traffic.profiling").result == "False"


def test_an_error_fails_the_cell_once_and_the_report_still_comes(run):
    cell = run("%%memotable\ncopy()\nraise KeyError('ab' * 2)")
    assert (cell.error, len(cell.pages), cell.text.count("KeyError: 'abab'")) == ("KeyError", 1, 1)
    assert f"Cell In[{cell.number}], line 3" in cell.text
    assert "notebook.py" not in cell.text
    assert run("traffic.profiling").result == "False"


def test_bad_input_is_refused_before_anything_runs(run):
    assert run("%%memotable\nran = 1\n(").error == "SyntaxError"
    assert "takes no arguments" in run("%%memotable --all\nran = 1").text
    assert run("ran").error == "NameError"


def test_users_text_stays_text(run):
    cell = run("%%memotable\nglobals()['<script>'] = memotable.asarray(np.ones(1 << 20))")
    assert "<script>" in cell.text
    assert "<script>" not in cell.pages[0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_kernel_answers_the_report_command(run, capsys):
    pid = run("import os\nweights = memotable.asarray(np.ones(1 << 20))\nos.getpid()").result
    assert main(["report", pid]) == 0
    assert re.search(r"8\.0 MiB .*\bweights\b", capsys.readouterr().out)


def test_unloading_removes_the_magic(run):
    assert run("%unload_ext memotable").text == ""
    assert run("%%memotable\n1").error == "UsageError"
    assert run("%load_ext memotable").text == ""
    assert run("%%memotable\n1").result == "1"


def test_jax_is_hooked_until_the_extension_is_unloaded(run):
    pytest.importorskip("jax")
    if why_no_cuda() is None:
        pytest.skip("the test with CuPy covers this")
    run("import memotable.hook\nmemotable.hook.start_interposer = lambda: None")  # No driver loads.
    run("%env MEMOTABLE_BACKEND=cuda\n%reload_ext memotable\nimport jax_on_cpu")
    run("table = memotable.default_table()\nbefore = table.stats().hits")
    loop = "x = jax_on_cpu.upload_five_times()\ntable.stats().hits - before, len(table)"
    cell = run(f"%%memotable\n{loop}")
    assert cell.result == "(3, 1)"
    assert re.search(r"5 +20\.0 MiB .* 12\.0 MiB +jax upload +\S*helpers/jax_on_cpu\.py", cell.text)
    assert run("%unload_ext memotable\nlen(table)").result == "0"
    assert run(loop).result == "(3, 0)"


@pytest.mark.cuda
@pytest.mark.watch
def test_cupy_is_hooked_until_the_extension_is_unloaded(run):
    loop = "for _ in range(5): cupy.asarray(x)\ntable.stats().hits - before, len(table)"
    run("import cupy\nx, table = np.ones(1 << 22), memotable.default_table()\ntable.clear()")
    run("before = table.stats().hits")
    assert run(loop).result == "(3, 1)"
    run("%unload_ext memotable")
    assert run(loop).result == "(3, 0)"
