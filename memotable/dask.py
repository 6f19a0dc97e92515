"""memotable on the workers of a Dask cluster: `client.register_plugin(Plugin(limit="50%"))`."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import memotable
from memotable.api import store_of
from memotable.concurrency.locks import short_lock
from memotable.settings import check_mode
from memotable.sizes import parse_size

try:
    from distributed import WorkerPlugin
    from distributed.worker import WORKER_ANY_RUNNING
except ImportError as error:
    raise ImportError(
        "memotable.dask needs Dask's `distributed` package: install memotable[dask]",
        name="distributed",
    ) from error

__all__ = ["Plugin", "reclaim", "report"]


class _Process:
    """The table and the hook, which workers that are threads of one process share."""

    def __init__(self) -> None:
        self.workers: set[int] = set()
        self._table = table = memotable.default_table()
        self._limit, self._validate = store_of(table).limit_as_given, table.validate
        self._hook = contextlib.ExitStack()
        self._hook.enter_context(memotable.install(table))

    def configure(self, limit: int | str | None, validate: str | None) -> None:
        self._table.limit = self._limit if limit is None else limit
        store_of(self._table).validate = validate or self._validate

    def close(self) -> None:
        self._hook.close()
        self._table.clear()
        self.configure(None, None)


_lock = short_lock()
_process: _Process | None = None


class Plugin(WorkerPlugin):  # type: ignore[misc]
    """A Dask plugin that calls `memotable.install` on each worker, with its default table.

    Pass it to `client.register_plugin`, which covers future workers too. Registering another
    changes the settings, and keeps the entries.

    Args:
        limit: A cap on each worker's entries on each device, such as "8GiB" or "50%". None leaves
            the worker's own setting, which MEMOTABLE_LIMIT gives.
        validate: "auto", "digest", "trust" or "paranoid", as for `MemoTable`. None leaves the
            worker's own setting, which MEMOTABLE_VALIDATE gives.
    """

    name = "memotable"

    def __init__(self, limit: int | str | None = None, validate: str | None = None) -> None:
        if limit is not None:
            parse_size(limit, "limit")
        self.limit = limit
        self.validate = None if validate is None else check_mode(validate)

    def setup(self, worker: Any) -> None:
        global _process
        with _lock:
            _process = _process or _Process()
            _process.workers.add(id(worker))
            _process.configure(self.limit, self.validate)

    def teardown(self, worker: Any) -> None:
        # Dask replaces a plugin by tearing the old one down just before it sets the new one up.
        # So the entries are given up only once the event loop has had its turn.
        with _lock:
            if _process is not None:
                _process.workers.discard(id(worker))
        if worker.status in WORKER_ANY_RUNNING:
            worker.loop.add_callback(_close_if_unused)
        else:
            _close_if_unused()


def _close_if_unused() -> None:
    global _process
    with _lock:
        if (process := _process) is not None and not process.workers:
            _process = None
            process.close()


def reclaim(client: Any, **options: Any) -> Any:
    """Run `memotable.reclaim` on each worker, to give unused device memory back.

    Args:
        client: The cluster's `distributed.Client`.
        **options: `evict`, `need`, `device` and `caches`, as for `memotable.reclaim`.

    Returns:
        A dict of `Reclaimed` by worker address.
    """
    return client.run(_aside, memotable.reclaim, options)


def report(client: Any, **options: Any) -> Any:
    """Run `memotable.report` on each worker, to see who holds device memory.

    Args:
        client: The cluster's `distributed.Client`.
        **options: `holders`, as for `memotable.report`.

    Returns:
        A dict of `Report` by worker address.
    """
    return client.run(_aside, memotable.report, options)


async def _aside(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Off the worker's event loop, which must go on answering while this waits for the device."""
    return await asyncio.to_thread(function, **options)
