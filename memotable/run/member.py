"""One process's part in a run: its hook, its records and its share of the budget."""

import contextlib

from memotable import hook
from memotable._native import loader
from memotable.api import MemoTable, configure_default_table, default_table, store_of
from memotable.cache.store import lru_listeners
from memotable.concurrency.fork import after_fork
from memotable.diagnostics.traffic import traffic
from memotable.pressure.looks import looks
from memotable.run.budget import SharedBudget
from memotable.run.ledger import Ledger, open_ledger
from memotable.run.options import Run
from memotable.run.recording import Recorder


class Member:
    """With no ledger, child processes are left alone. Nothing here starts a backend."""

    def __init__(self, settings: Run, ledger: Ledger | None) -> None:
        global _member
        self.settings = settings
        self.ledger = ledger
        self.recorder = Recorder(ledger)
        self.table: MemoTable | None = None
        self.relief = looks.totals
        self._undo = contextlib.ExitStack()
        lru_listeners.append(self.recorder.record_table)
        self._undo.callback(lru_listeners.remove, self.recorder.record_table)
        configure_default_table("run", self._set_up)
        self._undo.callback(configure_default_table, "run", id)
        traffic.set_profiling(settings.profile)
        if ledger is not None and not loader.why_unavailable():
            _shared_ledgers.append(ledger)
            loader.engine().share_offers(*ledger.offer_addresses())
        # The default table, so that the program's own calls share its entries and its limit.
        self._undo.push(hook.install_lazily(default_table, settings.libraries))
        _member = self

    def _set_up(self, table: MemoTable) -> None:
        self.table = table
        if self.settings.limit is not None:
            table.limit = self.settings.limit
        if self.ledger is not None:
            store = store_of(table)
            store.caps.append(SharedBudget(self.ledger, store).cap)

    def record_as_worker(self) -> None:
        self.recorder.record_traffic()
        if self.ledger is not None:
            looks.count_in(self.ledger.new_relief())

    def leave(self) -> None:
        global _member
        _member = None
        traffic.set_profiling(False)
        self._undo.close()


_member: Member | None = None
_shared_ledgers: list[Ledger] = []  # The interposer reads these, so they must stay mapped.


def join(text: str, is_worker: bool) -> Member | None:
    """Hook this process, unless it is a child that the run leaves alone."""
    run = Run.from_text(text)
    if not is_worker:
        return Member(run, run.address and open_ledger(run.address))
    if run.address is None:
        return None
    (member := Member(run, Ledger(run.address))).record_as_worker()
    return member


@after_fork
def _become_worker() -> None:
    if (member := _member) is not None:
        member.recorder.disown()
        if member.ledger is None:
            member.leave()
        else:
            member.record_as_worker()
