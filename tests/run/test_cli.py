"""The `memotable` command, with Python itself as the reference for `run`."""

import functools
import json
import os
import signal
import sys
import textwrap

import pytest
from support import ROOT, MiB, start_python

import memotable
from memotable.run.commands import main

INTROSPECT = """
    import __main__, sys
    print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
    print(vars(__main__) is globals(), type(__loader__).__name__, type(__builtins__).__name__)
"""


@pytest.fixture
def python(tmp_path):
    return functools.partial(start_python, cwd=tmp_path)


@pytest.fixture
def write(tmp_path):
    def write(name, code):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(code))

    return write


@pytest.fixture
def as_python(python):
    """Runs a program both ways, and requires the summary to be the only difference."""

    def as_python(*program):
        stock, ours = python(*program), python("-m", "memotable", "run", *program)
        *errors, summary = ours.stderr.splitlines()
        expected = stock.returncode, stock.stdout, stock.stderr.splitlines()
        assert (ours.returncode, ours.stdout, errors) == expected
        assert summary.startswith("memotable: 0 hits")
        return ours

    return as_python


@pytest.mark.parametrize("program", ["app/tool.py", "app", "-m app", "-mapp.tool"])
def test_a_program_sees_what_python_would_show_it(as_python, write, program):
    for name in "tool", "__main__":
        write(f"app/{name}.py", INTROSPECT)
    result = as_python(*program.split(), "--limit", "x", "--", "-m", "-h", "")
    assert "'--limit', 'x', '--', '-m', '-h', '']" in result.stdout


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('no input')", 1),
        ("def f():\n    raise KeyError(1) from OSError()\nf()", 1),
        ("def broken(:", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("import sys\nsys.excepthook = lambda *e: print(e[2].tb_lineno, e[2].tb_next)\n1 / 0", 1),
    ],
)
def test_a_program_ends_as_it_would_under_python(as_python, write, code, status):
    write("s.py", code)
    assert as_python("s.py").returncode == status


@pytest.mark.parametrize("options", ["", "--profile --limit 1GiB --libraries jax --report r.txt"])
def test_a_program_can_still_configure_numpy(python, write, options):
    code = """
        import os, sys
        print("numpy" in sys.modules)
        os.environ |= {"OPENBLAS_NUM_THREADS": "2", "NUMPY_MADVISE_HUGEPAGE": "0"}
        import numpy
        x = numpy.random.default_rng(0).random(1_000_003)
        print((x @ x).hex(), numpy._core.multiarray._get_madvise_hugepage())
    """
    write("s.py", code)
    ours = python("-m", "memotable", "run", *options.split(), "s.py")
    assert (ours.returncode, ours.stdout) == (0, python("s.py").stdout)
    assert ours.stdout.split()[::2] == ["False", "False"]


@pytest.mark.parametrize(
    "start", ["from memotable import shared", "import memotable.torch", "import memotable.testing"]
)
def test_the_limit_holds_whichever_way_the_program_first_uses_memotable(python, write, start):
    write("s.py", f"{start}\nfrom memotable.api import default_table as t\nprint(t().limit)")
    assert python("-m", "memotable", "run", "--limit", "1KiB", "s.py").stdout == "1024\n"


def test_a_program_imports_memotable_as_it_would_under_python(as_python, write):
    code = """
        import importlib.util, sys
        print("memotable" in sys.modules, importlib.util.find_spec("memotable").origin)
        import memotable
        print("numpy" in sys.modules, set(memotable.__all__) - set(vars(memotable)))
        print(memotable.torch.__name__, type(memotable.__loader__), type(memotable.__spec__.loader))
        print(memotable.errors.MemoTableError is importlib.reload(memotable).MemoTableError)
    """
    write("s.py", code)
    assert "True set()" in as_python("s.py").stdout


def test_an_import_of_memotable_that_fails_can_be_tried_again(python, write):
    code = """
        import sys
        sys.modules["numpy"] = None
        try:
            import memotable
        except ImportError:
            del sys.modules["numpy"]
            import memotable
            print(memotable.errors.FreedError is memotable.FreedError)
    """
    write("s.py", code)
    assert python("-m", "memotable", "run", "s.py").stdout == "True\n"


def test_a_program_starts_with_the_modules_that_python_starts_with(as_python, write):
    code = """
        import sys
        ours = {"_posixsubprocess", "atexit", "time"}  # No file of a program can have these names.
        print(sorted(name for name in {*sys.modules} - ours if not name.startswith("_memotable")))
    """
    write("s.py", code)
    as_python("s.py")


@pytest.mark.parametrize("order", ["torch, {0}", "{0}, torch"])
@pytest.mark.parametrize("name", ["json", "logging", "queue", "signal", "fractions", "textwrap"])
def test_a_programs_own_module_is_hidden_by_none_of_ours(python, write, name, order):
    write("torch.py", "")
    write(f"{name}.py", "print('imported'); MINE = 1")
    code = f"""
        import {order.format(name)}
        import sys, memotable, numpy
        print({name}.MINE, sys.modules["{name}"] is {name})
        memotable.shared(x := numpy.ones(8)), memotable.shared(x)
    """
    write("s.py", code)
    options = "--profile", "--report", "r.json"
    # CuPy itself could not be imported beside these files.
    result = python("-m", "memotable", "run", *options, "s.py", MEMOTABLE_BACKEND="emulated")
    assert (result.returncode, result.stdout) == (0, "imported\n1 True\n"), result.stderr
    assert result.stderr.startswith("memotable: 1 hit, 1 miss")
    assert ("alone" in result.stderr, "wrote the report" in result.stderr) == (False, True)


def test_pythons_own_options_are_passed_on(python, write):
    write("s.py", "import sys; print(sys.flags, sys.warnoptions, sys._xoptions, __debug__)")
    for ours, flags in ("-O -Werror -X utf8 -m", "-O -Werror -X utf8"), ("-BOm", "-BO"):
        result = python(*ours.split(), "memotable", "run", "s.py")
        assert result.stdout == python(*flags.split(), "s.py").stdout


def test_a_python_that_ignores_the_environment_runs_the_program_and_says_so(write, tmp_path):
    write("s.py", "import sys; print(sys.flags.ignore_environment)")
    result = start_python("-E", "-m", "memotable", "run", str(tmp_path / "s.py"), cwd=ROOT)
    assert (result.stdout, "left the program alone" in result.stderr) == ("1\n", True)


@pytest.fixture
def command(write, tmp_path):
    """Makes an executable, and gives the variable that puts it on the path."""

    def command(name, text):
        write(f"bin/{name}", text)
        (tmp_path / "bin" / name).chmod(0o755)
        return {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}

    return command


@pytest.mark.parametrize("name", ["tool", "shim"])
def test_a_console_script_runs_with_its_workers(python, command, tmp_path, name):
    code = f"""\
        #!{sys.executable}
        import os, subprocess, sys
        print(os.path.basename(sys.argv[0]), sys.argv[1:], flush=True)
        work = "import memotable, numpy; memotable.shared(numpy.ones(8))"
        subprocess.run([sys.executable, "-c", work], env=dict(os.environ))
        sys.exit(3)
    """
    command("tool", code)
    (tmp_path / name).mkdir()  # Python could not run this folder, so it does not count.
    path = command("shim", '#!/bin/sh\nexec tool "$@"')
    result = python("-m", "memotable", "run", name, "--limit", "a b", **path)
    assert (result.returncode, result.stdout) == (3, "tool ['--limit', 'a b']\n")
    assert "0 hits, 1 miss" in result.stderr
    assert "this counts 1 worker" in result.stderr


def test_a_command_may_be_given_by_its_path(python, command, write):
    write("s.py", "import memotable; print(memotable.default_table().limit)")
    command("tool", f'#!/bin/sh\nexec {sys.executable} "$@"')
    for program in sys.executable, "bin/tool":
        result = python("-m", "memotable", "run", "--limit", "1KiB", program, "s.py")
        assert (result.stdout, result.stderr.count("\n")) == ("1024\n", 1)


def test_a_program_that_restarts_itself_stays_hooked(python, write):
    code = """
        import os, sys
        if len(sys.argv) == 1:
            os.execv(sys.executable, [sys.executable, "s.py", "again"])
        sys.path.insert(0, b".")  # Imports pass over such an entry.
        import memotable
        print(memotable.default_table().limit)
    """
    write("s.py", code)
    assert python("-m", "memotable", "run", "--limit", "1KiB", "s.py").stdout == "1024\n"


def test_a_command_that_cannot_start_is_named(python, command):
    result = python("-m", "memotable", "run", "tool", **command("tool", "#!/no/such/python"))
    assert (result.returncode, result.stderr.count("\n")) == (126, 1)
    assert "cannot run" in result.stderr


@pytest.mark.parametrize("inner", ["numpy", "memotable"])
def test_the_limit_holds_after_an_import_that_fails_around_another(python, write, inner):
    write("cupy.py", f"import {inner}; raise ImportError")
    code = """
        import contextlib
        with contextlib.suppress(ImportError):
            import cupy
        import memotable
        print(vars(memotable)["default_table"]().limit)
    """
    write("s.py", code)
    assert python("-m", "memotable", "run", "--limit", "1KiB", "s.py").stdout == "1024\n"


def test_a_program_whose_files_hide_a_module_that_the_hook_needs_runs_and_is_told(python, write):
    write("xxhash.py", "raise ImportError('not that one')")
    write("torch.py", "answer = 42")
    write("s/__main__.py", "import sys; sys.path.insert(0, '.'); import torch; print(torch.answer)")
    result = python("-P", "-m", "memotable", "run", "s")
    assert (result.returncode, result.stdout) == (0, "42\n")
    assert result.stderr.splitlines()[1:] == [
        "memotable: left the main process alone: not that one"
    ]


def test_a_program_that_bypasses_our_finder_is_told(python, write):
    write("torch.py", "")
    code = """
        import importlib.machinery, sys
        sys.meta_path.insert(0, importlib.machinery.PathFinder)
        import torch
    """
    write("s.py", code)
    result = python("-m", "memotable", "run", "s.py")
    assert "left the main process alone: memotable's import hook did not see" in result.stderr


def test_a_modules_traceback_has_no_frame_of_ours(as_python, write):
    write("s.py", "1 / 0")
    assert "ZeroDivisionError" in as_python("-m", "s").stderr


def test_pickling_spawn_fork_and_exit_handlers_work(as_python, write):
    code = """
        import atexit, multiprocessing, os, pickle, sys, warnings
        class Point: pass
        def square(n): return n * n
        if __name__ == "__main__":
            warnings.simplefilter("ignore")
            if not os.fork():
                sys.exit()
            os.wait()
            atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Point()))) is Point))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(square, [2, 3]))
    """
    write("s.py", code)
    assert as_python("s.py").stdout == "[4, 9]\nTrue\n"


def test_the_summary_and_the_report_cover_the_program(python, write, tmp_path):
    code = """
        import os, memotable, numpy
        x = numpy.ones(1 << 17)
        for _ in range(3):
            memotable.shared(x)
        os.chdir("elsewhere")
        raise SystemExit(3)
    """
    write("elsewhere/s.py", code)
    result = python(
        "-m", "memotable", "run", "--limit=8MiB", "--report", "r.json", "elsewhere/s.py"
    )
    assert result.returncode == 3
    lines = result.stderr.splitlines()
    assert lines.pop(1).startswith("memotable: detector: ")
    assert lines == [
        "memotable: 2 hits, 1 miss, 0 refreshes, 0 evictions; "
        "2.0 MiB saved, 1.0 MiB uploaded, peak 1.0 MiB",
        f"memotable: wrote the report to {tmp_path.resolve() / 'r.json'}",
    ]
    data = json.loads((tmp_path / "r.json").read_text())
    assert data["tables"][0]["limit"] == 8 * MiB
    assert data["entries"][0]["holders"][0]["path"] == "__main__.x"


def test_the_report_names_what_held_the_memory_when_it_ran_out(python, write, tmp_path):
    code = """
        import memotable, numpy
        def train():
            batches = []
            while True:
                x = numpy.ones(1 << 17)
                batches.append((x, memotable.shared(x)))
        train()
    """
    write("s.py", code)
    result = python("-m", "memotable", "run", "--limit", "2MiB", "--report", "r.txt", "s.py")
    assert (result.returncode, "OutOfMemoryError" in result.stderr) == (1, True)
    assert "device array held by batches[1][1] in a local of train()" in (
        (tmp_path / "r.txt").read_text()
    )


def test_the_device_is_not_touched_unless_the_program_does(python, write):
    code = """
        import memotable
        backend = memotable.default_table().backend
        print(backend.contexts)
        backend.driver.context_id = backend.mem_info = backend.driver.device_count = None
    """
    write("s.py", code)
    result = python("-m", "memotable", "run", "--limit", "50%", "s.py")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (0, "{}\n", 1)


def test_no_backend_starts_until_the_program_needs_one(python, write):
    code = """
        import memotable.cuda.backends
        print(memotable.cuda.backends.started_default(), memotable.default_table().limit)
        memotable.default_table().close()
        print(memotable.default_table().limit)
    """
    write("s.py", code)
    result = python("-m", "memotable", "run", "--limit", "1KiB", "s.py")
    assert result.stdout == "False 1024\n1024\n"


def test_a_machine_with_a_gpu_is_not_asked_about_it_for_a_program_without_copies(python, write):
    pytest.importorskip("cuda.bindings")
    code = """
        import os, sys, memotable.run.commands
        sys.modules["memotable.run.commands.run"]._DEVICE_FILES = [os.devnull]
        memotable.run.commands.main(["run", "s.py"])
    """
    write("s.py", "import sys; print({'memotable.cuda.libcuda', 'cupy'} & set(sys.modules))")
    result = python("-c", textwrap.dedent(code), MEMOTABLE_BACKEND="")
    assert (result.returncode, result.stdout) == (0, "set()\n")
    assert result.stderr.startswith("memotable: 0 hits, 0 misses: no transfer was seen in ")


@pytest.mark.parametrize("name", ["LIMIT", "VALIDATE", "BACKEND", "LIBRARIES"])
def test_a_bad_variable_is_refused_before_the_program(python, write, name):
    write("s.py", "print('ran')")
    result = python("-m", "memotable", "run", "s.py", **{f"MEMOTABLE_{name}": "nonsense"})
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert f"MEMOTABLE_{name}" in result.stderr


def test_the_summary_counts_a_table_that_was_closed(python, write):
    code = """
        import memotable, numpy
        with memotable.MemoTable() as table:
            table.shared(x := numpy.ones(1 << 17)), table.shared(x)
    """
    write("s.py", code)
    assert python("-m", "memotable", "run", "s.py").stderr.startswith("memotable: 1 hit, 1 miss,")


@pytest.mark.cuda
def test_a_program_can_still_choose_its_devices(as_python, write):
    code = """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        from cuda.bindings import driver
        print(driver.cuInit(0)[0].name)
    """
    write("s.py", code)
    assert as_python("s.py").stdout == "CUDA_ERROR_NO_DEVICE\n"


@pytest.mark.cuda
@pytest.mark.watch
def test_unmodified_cupy_code_gets_hits(python, write):
    code = """
        import cupy, numpy
        x = numpy.arange(1 << 20)
        print([bool((cupy.asarray(x).get() == x).all()) for _ in range(5)].count(True))
    """
    write("s.py", code)
    result = python("-m", "memotable", "run", "s.py")
    assert (result.stdout, "memotable: 3 hits, 2 misses" in result.stderr) == ("5\n", True)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--report nowhere/r.html s.py", 2, "its folder does not exist"),
        ("missing.py", 2, "No such file"),
        ("-m missing.too", 1, "No module named 'missing'"),
    ],
)
def test_what_cannot_work_is_refused_before_the_program(python, write, arguments, status, message):
    write("s.py", "print('ran')")
    result = python("-m", "memotable", "run", *arguments.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--version", 0, f"memotable {memotable.__version__}"),
        ("run --help", 0, "--report FILE"),
        ("", 2, "required"),
        ("run", 2, "name a script"),
        ("run -m", 2, "name a script"),
        ("run --limit lots s.py", 2, "'512MiB'"),
        ("run --libraries torch,tensorflow s.py", 2, "tensorflow"),
        ("run --report r.pdf s.py", 2, ".txt, .json or .html"),
    ],
)
def test_usage(capsys, arguments, status, message):
    with pytest.raises(SystemExit) as caught:
        main(arguments.split())
    assert caught.value.code == status
    assert message in "".join(capsys.readouterr())


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("command", ["doctor", "demo --size 0", "seccomp"])
def test_a_command_whose_reader_has_gone_ends_quietly(python, command, unbuffered):
    code = """
        import io, os, sys
        sys.modules.update(dict.fromkeys(["cupy", "torch", "jax", "numba"]))
        sys.stdin = io.StringIO('{"defaultAction": "SCMP_ACT_ERRNO", "syscalls": []}')
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        from memotable.run.commands import main
        sys.exit(main())
    """
    # With the libraries hidden, the demo could not start on a GPU.
    variables = {"MEMOTABLE_BACKEND": "emulated", "PYTHONUNBUFFERED": unbuffered}
    result = python("-c", textwrap.dedent(code), *command.split(), **variables)
    assert (result.returncode, result.stderr) == (1, "")
