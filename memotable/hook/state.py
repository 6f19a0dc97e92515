"""The hook's table and its rules, which all libraries share."""

from collections.abc import Callable
from typing import Protocol

from memotable.api import MemoTable, store_of
from memotable.cache.store import Store
from memotable.cuda.context import Context
from memotable.diagnostics.traffic import traffic
from memotable.errors import MemoTableError
from memotable.hook.fallback import contain
from memotable.hook.rules import Rules


class HookedLibrary(Protocol):
    name: str

    def cap(self, context: Context) -> int | None: ...


class HookState:
    """It makes its table at the first large upload, so that other programs never start CUDA."""

    rules: Rules  # It is made with `store`.

    def __init__(self, make_table: Callable[[], MemoTable]) -> None:
        self._make_table = make_table
        self._table: MemoTable | None = None  # Its death would close the store.
        self.libraries: list[HookedLibrary] = []
        self.store: Store | None = None
        self._giving_way: list[Store] = []
        self.active = True

    def start(self) -> Store:
        if self.store is None:
            table = self._make_table()
            store = store_of(table)
            rules = Rules(store)
            if self.store is None:  # No thread can switch between this test and the assignments.
                self._table, self.rules, self.store = table, rules, store
                if self.active:
                    store.caps = [*store.caps, self._cap]
                self.let_give_way(table)
        return self.store

    def let_give_way(self, table: MemoTable) -> None:
        """Until this hook ends, a table's idle entries make room for other allocators."""
        store = store_of(table)
        if self.active:
            self._giving_way, store.gives_way = [*self._giving_way, store], True

    def stop(self) -> None:
        self.active = False
        for each in self._giving_way:
            each.gives_way = False
        if (store := self.store) is not None:
            store.caps = [cap for cap in store.caps if cap != self._cap]

    def open_store(self, library: HookedLibrary) -> Store | None:
        """None if the hook has ended, or its table is closed or cannot be made."""
        try:
            store = self.store or (traffic.time_start(self.start) if self.active else None)
        except (MemoTableError, ValueError) as error:
            contain(error)
            traffic.left_alone[library.name] = str(error)
            return None
        return store if store is not None and self.active and not store.closed else None

    def _cap(self, context: Context) -> int | None:
        caps = [library.cap(context) for library in self.libraries]
        return min([cap for cap in caps if cap is not None], default=None)
