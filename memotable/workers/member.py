"""One process's part in a run: its hook, its records and its share of the budget."""

import contextlib
import json

from memotable import __version__, hook
from memotable.api import MemoTable, configure_default_table, default_table, store_of
from memotable.cache.store import lru_listeners
from memotable.fork import after_fork
from memotable.traffic import traffic
from memotable.workers.budget import SharedBudget
from memotable.workers.leader import Settings
from memotable.workers.ledger import Address, Ledger
from memotable.workers.recording import Recorder


class Member:
    """With no ledger, child processes are left alone. Nothing here starts a backend."""

    def __init__(self, settings: Settings, ledger: Ledger | None) -> None:
        global _member
        if _member is not None:  # This process is the child of one run, and starts another.
            _member.leave()
        self.settings = settings
        self.ledger = ledger
        self.recorder = Recorder(ledger)
        self.table: MemoTable | None = None
        self._undo = contextlib.ExitStack()
        lru_listeners.append(self.recorder.record_table)
        self._undo.callback(lru_listeners.remove, self.recorder.record_table)
        configure_default_table(self._set_up)
        self._undo.callback(configure_default_table, id)
        traffic.profiling = settings.profile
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

    def leave(self) -> None:
        global _member
        _member = None
        traffic.profiling = False
        self._undo.close()


_member: Member | None = None


def join(text: str) -> None:
    """Hook a child process. `text` is the variable that the `Leader` has set."""
    run = json.loads(text)
    if run["version"] != __version__:
        raise RuntimeError(f"it has memotable {__version__}, not {run['version']}")
    Member(Settings(*run["settings"]), Ledger(Address(*run["address"]))).recorder.record_traffic()


@after_fork
def _become_worker() -> None:
    if (member := _member) is not None:
        member.recorder.disown()
        if member.ledger is None:
            member.leave()
        else:
            member.recorder.record_traffic()
