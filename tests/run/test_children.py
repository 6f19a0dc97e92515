"""`memotable run` reaches every kind of worker, and its summary adds them up."""

import re

import pytest

WORK = """
    def work(_=None):
        import memotable, numpy
        x = numpy.ones(MiB, "u1")
        for _ in range(5):
            memotable.shared(x)
        return os.getpid()
"""
COPY = """
    def copy(seconds=0.25):
        import memotable.hook
        from memotable.diagnostics.traffic import Reason, traffic
        def hooked():
            return traffic.call_site("torch", "upload")
        hooked().add(4 * MiB, seconds, 0, Reason.CHANGED)
        traffic.left_alone["jax"] = "its seam\\nis unknown"
"""
ONE_WORKER = [
    "memotable: 4 hits, 1 miss, 0 refreshes, 0 evictions; "
    "4.0 MiB saved, 1.0 MiB uploaded, peak 1.0 MiB",
    "memotable: this counts 1 worker",
]
METHODS = ["spawn", "forkserver", "fork"]


def in_process(method, target, times=1):
    return f"""
        if __name__ == "__main__":
            for _ in range({times}):
                child = multiprocessing.get_context("{method}").Process(target={target})
                child.start()
                child.join()
    """


@pytest.mark.parametrize("method", METHODS)
def test_a_pools_worker_is_counted_though_the_pool_terminates_it(run, method):
    main = f"""
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                pool.apply(work)
    """
    *lines, detector = run(WORK, main).stderr.splitlines()
    assert lines == ONE_WORKER
    assert detector.startswith("memotable: detector: ")


def test_joblibs_workers_are_counted(run):
    pytest.importorskip("joblib")
    main = """
        import joblib
        print(len(set(joblib.Parallel(2)(map(joblib.delayed(work), range(3))))))
    """
    result = run(WORK, main)
    assert result.stderr.startswith("memotable: 12 hits, 3 misses")
    assert f"this counts {result.stdout.strip()} worker" in result.stderr


@pytest.mark.parametrize(
    "ending", ["pass", "os._exit(0)", "os.kill(os.getpid(), 9)", "os.execv('/bin/true', ['true'])"]
)
def test_a_grandchild_is_counted_however_it_ends(run, ending):
    main = f"""
        if len(sys.argv) < 3:
            subprocess.run([sys.executable, *sys.argv, "deeper"], cwd=os.path.dirname(__file__))
        else:
            work()
            {ending}
    """
    assert run(WORK, main).stderr.splitlines()[:2] == ONE_WORKER


def test_the_main_process_and_its_workers_add_up_but_their_peaks_do_not(run):
    result = run(WORK, in_process("spawn", "work", 2), "if __name__ == '__main__': work()")
    assert result.stderr.splitlines()[:2] == [
        "memotable: 12 hits, 3 misses, 0 refreshes, 0 evictions; "
        "12.0 MiB saved, 3.0 MiB uploaded, peak 1.0 MiB in one table",
        "memotable: this counts the main process and 2 workers",
    ]


def test_a_forked_child_does_not_count_its_parents_work_again(run):
    result = run(WORK, COPY, "work(), copy()", in_process("fork", "copy"), options="--profile")
    assert "memotable: 4 hits, 1 miss," in result.stderr
    assert re.search(r"500\.0 ms +2 +8\.0 MiB", result.stderr)


def test_threads_of_several_workers_take_records_at_once_and_none_is_lost(run):
    main = """
        from concurrent.futures import ThreadPoolExecutor
        import memotable.hook
        from memotable.diagnostics.traffic import traffic
        def copy(n):
            code = "traffic.call_site('jax', 'download').add(1024, 0, 0, None)"
            exec(compile(code, f"{n}", "exec"))
        def work(_):
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(copy, range(1024)))
        sys.setswitchinterval(1e-5)
        with multiprocessing.get_context("fork").Pool(4, maxtasksperchild=1) as pool:
            pool.map(work, range(8), 1)
    """
    assert re.match(r"(?s)memotable: copied 8.0 MiB down\n.* 8 workers", run(main).stderr)


def test_a_worker_that_outlives_the_run_is_mentioned_and_its_children_still_work(run):
    main = """
        if len(sys.argv) == 1:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            child = subprocess.Popen([sys.executable, "s.py", "worker"], **pipes)
            child.stdout.readline()
        elif len(sys.argv) == 2:
            print(work(), flush=True)
            sys.stdin.read()
            subprocess.run([sys.executable, *sys.argv, "late"])
        else:
            work()
            print("late", file=sys.stderr)
    """
    lines = run(WORK, main).stderr.splitlines()
    assert (lines[1], lines[3:]) == ("memotable: this counts 1 worker, 1 still running", ["late"])


@pytest.mark.parametrize("method", METHODS)
def test_the_time_of_workers_is_not_passed_off_as_a_share_of_the_run(run, method):
    lines = run(COPY, in_process(method, "copy", 2)).stderr.splitlines()
    found = re.fullmatch(
        r"memotable: copying took ([\d.]+)% of the run's ([\d.]+) (m?s) in the busiest process",
        lines.pop(1),
    )
    seconds = float(found[2]) / (1000 if found[3] == "ms" else 1)
    assert float(found[1]) == pytest.approx(25 / seconds, rel=0.02, abs=0.1)
    assert lines == [
        "memotable: copied 8.0 MiB up in 500.0 ms (0.02 GB/s)",
        "memotable: 0 hits, 0 misses: nothing was cached",
        "memotable: this counts 2 workers",
        "memotable: not cached: about 8.0 MiB, changed between uploads",
        "memotable: run with --profile to see the lines, and what to do about them",
        r"memotable: left jax alone: its seam\nis unknown",
    ]


@pytest.mark.parametrize("method", METHODS)
def test_the_profile_has_one_row_for_a_line_of_several_workers(run, method):
    check = """
        def checked():
            import memotable.hook
            from memotable.diagnostics.traffic import traffic
            print(traffic.profiling)
            copy(0.5)
    """
    result = run(COPY, check, in_process(method, "checked", 2), options="--profile")
    assert result.stdout == "True\nTrue\n"
    *_, row, reason, remedy = result.stderr.splitlines()
    assert re.fullmatch(r" +1\.00 s +2 +8\.0 MiB +0\.01 GB/s +0 B +torch upload +.*s\.py:\d+", row)
    assert ("changed between" in reason, "on the device" in remedy) == (True, True)


@pytest.mark.parametrize("method", METHODS)
def test_no_children_leaves_them_as_python_would(run, method):
    show = """
        def show():
            import memotable
            work()
            print(memotable.default_table().limit, "startup" in os.environ["PYTHONPATH"])
    """
    result = run(WORK, show, in_process(method, "show"), options="--no-children --limit 8MiB")
    assert result.stdout == "None False\n"
    [summary] = result.stderr.splitlines()
    assert summary.startswith("memotable: 0 hits")


def test_a_run_inside_a_run_gives_its_own_summary(run):
    main = """
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, "-m", "memotable", "run", "s.py", "inner"])
        elif len(sys.argv) == 2:
            subprocess.run([sys.executable, *sys.argv, "worker"])
        else:
            work()
    """
    *inner, _, outer = run(WORK, main).stderr.splitlines()
    assert (inner, outer.startswith("memotable: 0 hits")) == (ONE_WORKER, True)


def test_a_run_inside_a_run_also_starts_its_program_without_numpy(run):
    main = """
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, "-m", "memotable", "run", "s.py", "inner"])
        else:
            print("numpy" in sys.modules)
            work()
    """
    result = run(WORK, main)
    assert result.stdout == "False\n"
    assert re.findall(r"memotable: (\d+) hits", result.stderr) == ["4", "0"]


def test_a_worker_that_closes_every_descriptor_keeps_its_files_and_is_counted(run, tmp_path):
    daemon = """
        def daemon():
            import memotable
            os.closerange(3, 100)
            files = [open("own", "ab") for _ in range(20)]
            copy()
            os._exit(0)
    """
    result = run(COPY, daemon, in_process("spawn", "daemon"))
    assert (tmp_path / "own").read_bytes() == b""
    assert "4.0 MiB up" in result.stderr


def test_a_main_process_that_closes_every_descriptor_admits_the_gap(run):
    result = run("os.closerange(3, 100)", WORK, "work()")
    assert result.stderr.startswith("memotable: 4 hits")
    assert "figures may be missing" in result.stderr


def test_a_python_built_against_old_c_headers_works(run, site):
    forget = "import mmap, os; vars(mmap).pop('MADV_HUGEPAGE', 0); vars(os).pop('memfd_create', 0)"
    huge_pages = """
        from memotable.host.memory import aligned_bytes
        aligned_bytes(4 * MiB)
    """
    folder, variables = site
    (folder / "sitecustomize.py").write_text(forget)
    result = run(WORK, huge_pages, in_process("spawn", "work"), **variables)
    assert result.stderr.splitlines()[:2] == ONE_WORKER


def test_where_the_record_cannot_be_shared_the_program_runs_and_is_told(run, site):
    no_large_files = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)"
    folder, variables = site
    (folder / "sitecustomize.py").write_text(no_large_files)
    result = run(WORK, "work()", **variables)
    warning, summary, _ = result.stderr.splitlines()
    assert warning.startswith("memotable: child processes will be left alone: ")
    assert summary == ONE_WORKER[0]


def test_no_temporary_file_is_made(run, tmp_path):
    (tmp_path / "temp").mkdir()
    look = "if __name__ == '__main__': print(os.listdir('temp'))"
    result = run(WORK, in_process("spawn", "work"), look, TMPDIR=str(tmp_path / "temp"))
    assert (result.stdout, "1 worker" in result.stderr) == ("[]\n", True)


@pytest.mark.parametrize(("options", "hits"), [("", 3), ("--libraries torch", 0)])
def test_a_spawned_worker_is_hooked_by_its_import_of_jax(run, options, hits):
    pytest.importorskip("jax")
    code = """
        os.environ.update(MEMOTABLE_BACKEND="cuda", MEMOTABLE_NATIVE="0", JAX_PLATFORMS="cpu")
        def work():
            import jax_on_cpu
            jax_on_cpu.upload_five_times()
    """
    result = run(code, in_process("spawn", "work"), options=options)
    assert f"memotable: {hits} hits" in result.stderr
    assert result.stderr.startswith("memotable: copied 20.0 MiB up") == bool(hits)


@pytest.mark.cuda
@pytest.mark.watch
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("library", "upload"),
    [
        ("cupy", "cupy.asarray(x)"),
        ("torch", "torch.from_numpy(x).cuda()"),
        ("jax", "jax.device_put(x)"),
        ("numba.cuda", "numba.cuda.to_device(x)"),
    ],
)
def test_unmodified_workers_get_hits(run, method, library, upload):
    pytest.importorskip(library)
    # JAX keeps the uploads that find the device busy, so it gets more tries.
    tries, hits = (12, "([3-9]|1[01])") if library == "jax" else (5, "[34]")
    code = f"""
        import numpy, {library}
        def work():
            x = numpy.ones(16 * MiB, "f4")
            for _ in range({tries}):
                {upload}
    """
    result = run(code, in_process(method, "work"))
    assert re.search(rf"memotable: {hits} hits.*\nmemotable: this counts 1 worker\n", result.stderr)
