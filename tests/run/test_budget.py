"""The processes of a run share one limit."""

import pytest

# Each worker runs the lines that it is sent, one at a time, and answers with the MiB that it holds.
WORKERS = """
    if sys.argv[1:]:
        import memotable, numpy
        table, kept = memotable.default_table(), []
        def upload(count):
            for _ in range(count):
                kept.append(numpy.ones(MiB, "u1"))
                table.asarray(kept[-1])
        for line in sys.stdin:
            exec(line)
            print(table.stats().device_bytes // MiB, flush=True)
        sys.exit()

    import atexit
    from support import eventually

    def start():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        worker = subprocess.Popen([sys.executable, "s.py", "worker"], **pipes)
        atexit.register(worker.communicate)
        return worker

    def tell(worker, line="pass"):
        print(line, file=worker.stdin)
        return int(worker.stdout.readline())

    a, b = start(), start()
"""


@pytest.mark.parametrize(
    "limit", [{"options": "--limit 8MiB"}, {"MEMOTABLE_LIMIT": "8MiB"}], ids=["option", "variable"]
)
def test_a_newcomer_gets_an_equal_share_and_the_sum_stays_within_the_limit(run, limit):
    steps = """
        assert tell(a, "upload(12)") == 8
        def is_shared():
            second, first = tell(b, "upload(1)"), tell(a)
            assert first + second <= 8
            return first == second == 4
        eventually(is_shared)
        print(tell(a, "upload(8)"), tell(b, "upload(8)"))
    """
    assert run(WORKERS, steps, **limit).stdout == "4 4\n"


def test_a_killed_workers_room_comes_back(run):
    steps = """
        assert tell(a, "upload(8)") == 8
        a.kill(), a.wait()
        print(tell(b, "upload(12)"))
    """
    assert run(WORKERS, steps, options="--limit 8MiB").stdout == "8\n"


def test_room_that_a_worker_has_stopped_asking_for_is_lent(run):
    steps = """
        tell(b, "import memotable.run.budget as budget; budget._SHARE_KEPT_S = 0")
        print(tell(a, "upload(1)"), tell(b, "upload(12)"), tell(a))
    """
    assert run(WORKERS, steps, options="--limit 8MiB").stdout == "1 7 1\n"


def test_arrays_in_use_stay_and_no_call_fails_for_anothers_sake(run):
    steps = """
        hold = "xs = [numpy.ones(MiB, 'u1') for _ in range(6)]; ds = list(map(table.shared, xs))"
        print(tell(a, hold), tell(b, hold))
        tell(a, "del ds"), tell(b, "del ds")
        eventually(lambda: tell(a) + tell(b) <= 8)
    """
    assert run(WORKERS, steps, options="--limit 8MiB").stdout == "6 6\n"


def test_a_table_that_the_program_gives_a_limit_has_that_room_to_itself(run):
    steps = """
        print(tell(a, "table.limit = '10MiB'; upload(12)"), tell(b, "upload(12)"), tell(a))
    """
    assert run(WORKERS, steps, options="--limit 8MiB").stdout == "10 8 10\n"


def emulate(*lines):
    setup = "backends._named['emulated'] = emulator = EmulatedBackend('32MiB', devices=2)"
    return f"""
        if sys.argv[1:]:
            from memotable.cuda import backends
            from memotable.testing import EmulatedBackend
            {"; ".join([setup, *lines])}
    """


def test_with_no_limit_they_share_half_of_the_device(run):
    steps = """
        assert tell(a, "upload(24)") == 16
        eventually(lambda: (tell(b, "upload(1)"), tell(a)) == (8, 8))
        print(tell(b, "upload(8)"))
    """
    assert run(emulate(), WORKERS, steps, MEMOTABLE_BACKEND="emulated").stdout == "8\n"


def test_devices_are_told_apart_by_identity_and_not_by_ordinal(run):
    steps = """
        tell(b, "emulator.driver.device_uuid = lambda device: b'another card'")
        print(tell(a, "upload(12)"), tell(b, "upload(12)"), tell(a))
    """
    result = run(emulate(), WORKERS, steps, options="--limit 25%", MEMOTABLE_BACKEND="emulated")
    assert result.stdout == "8 8 8\n"


def test_a_forked_child_that_drops_its_parents_entries_frees_no_room(run):
    steps = """
        tell(a, "upload(4)")
        tell(a, "os.wait() if os.fork() else (table.clear(), os._exit(0))")
        tell(b, "import memotable.run.budget as budget; budget._SHARE_KEPT_S = 0")
        print(tell(b, "upload(12)"))
    """
    assert run(WORKERS, steps, options="--limit 8MiB").stdout == "4\n"


def test_each_device_has_its_own_uuid(backend):
    uuids = list(map(backend.driver.device_uuid, range(backend.driver.device_count())))
    assert (len(set(uuids)), set(map(len, uuids))) == (len(uuids), {16})
