"""The Dask plugin, on real clusters on loopback."""

import json

import pytest
from support import MiB, run_python

pytest.importorskip("distributed")

# In a process of its own, since Dask starts threads, changes logging and tunes the collector.
CLUSTER = """
    import json, sys
    import dask, distributed, memotable.dask, numpy as np

    def total(x, turn):
        return int(memotable.download(memotable.asarray(x)).sum()) + turn

    def state():
        table = memotable.default_table()
        hooked = [each.table is table for each in memotable.hook._installations]
        return table.limit, table.validate, len(table), hooked

    # Every two seconds, Dask's memory manager would drop the second copy of a broadcast array.
    dask.config.set({"distributed.scheduler.active-memory-manager.start": False})
    processes = sys.argv[1] == "processes"
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, processes=processes, memory_limit=0, protocol="tcp://",
        host="127.0.0.1", dashboard_address=None, local_directory=sys.argv[2],
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its health routes listen anyway
    )
    with cluster, distributed.Client(cluster) as client:
        client.register_plugin(memotable.dask.Plugin(limit="1MiB", validate="trust"))
        client.register_plugin(memotable.dask.Plugin(limit="64MiB"))
        x = client.scatter(np.ones(1 << 18, np.int64), broadcast=True)
        tasks = [
            client.submit(total, x, turn, workers=[worker], pure=False)
            for worker in client.nthreads() for turn in range(4)
        ]
        seen = {"sums": client.gather(tasks)}
        client.register_plugin(memotable.dask.Plugin(limit="64MiB"))  # This must keep the entries.
        seen["during"] = list(client.run(state).values())
        reports = memotable.dask.report(client, holders=False)
        seen["addresses"] = reports.keys() == client.nthreads().keys()
        seen["totals"] = [report.to_dict()["totals"] for report in reports.values()]
        seen["evicted"] = [r.entries for r in memotable.dask.reclaim(client, evict=True).values()]
        client.gather(client.submit(total, x, 0, pure=False))
        client.unregister_worker_plugin("memotable")
        seen["after"] = list(client.run(state).values())
    print(json.dumps(seen))
"""


def on_cluster(kind, folder):
    result = run_python(CLUSTER, kind, str(folder), MEMOTABLE_VALIDATE="digest")
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout)
    assert seen["sums"] == [(1 << 18) + turn for turn in range(4)] * 2
    assert seen["addresses"]
    assert seen["after"] == [[None, "digest", 0, []]] * 2
    return seen


def test_tasks_that_share_a_scattered_array_upload_it_once_per_worker(tmp_path):
    seen = on_cluster("processes", tmp_path)
    assert seen["during"] == [[64 * MiB, "digest", 1, [True]]] * 2
    counts = [(t["misses"], t["hits"], t["bytes_uploaded"]) for t in seen["totals"]]
    assert counts == [(1, 3, 2 * MiB)] * 2
    assert seen["evicted"] == [1, 1]


def test_workers_in_one_process_share_one_table_and_one_hook(tmp_path):
    seen = on_cluster("threads", tmp_path)
    assert seen["during"] == [[64 * MiB, "digest", 2, [True]]] * 2


def test_bad_arguments_are_refused_on_the_client():
    from memotable.dask import Plugin

    with pytest.raises(ValueError, match="limit must be"):
        Plugin(limit="lots")
    with pytest.raises(ValueError, match="validate must be"):
        Plugin(validate="hope")
