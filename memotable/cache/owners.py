"""Finding entries: by the object that owns their host memory, and by address."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from memotable.cache.entry import Entry
from memotable.cache.routes import Route
from memotable.concurrency.reaper import DeathWatch, reaper
from memotable.detect.monitor import MIN_WATCH_BYTES, HitCheck
from memotable.host import Span
from memotable.host.layout import Layout
from memotable.host.memory import overlap
from memotable.libraries.inputs import is_borrowed
from memotable.sizes import KiB

# A plan takes about 1 KiB, so beyond the first few they add under 1% to their owner's memory.
_BASE_PLANS, _OWNER_BYTES_PER_PLAN, _MAX_PLANS = 8, 128 * KiB, 8192


class HitPlan:
    """What a call has worked out about a range, for the next call that names it: see hits.py."""

    __slots__ = ("arguments", "entry", "hit_check", "layout", "nbytes", "route")

    # Only `calls.ask` sets these two, since the other callers bring their own device memory.
    layout: Layout
    arguments: tuple[Any, ...]  # Kept alive, because the plan's key holds their ids.

    def __init__(self, entry: Entry, route: Route, nbytes: int) -> None:
        self.entry = entry
        self.route = route
        self.nbytes = nbytes  # The result's size.
        self.hit_check = HitCheck(route.span)


class OwnerRef(DeathWatch):
    """A weak reference to an owner, with its entries. Ids are reused, so callers check it too."""

    __slots__ = ("bounds", "entries", "ident", "packed_cost_bytes", "plans", "unwatch_ref")

    bounds: Span  # The addresses that it owned when its entries were made.
    packed_cost_bytes: int  # What its packed views have sent: see sparse.py.
    ident: int
    entries: dict[tuple[int, Any], Entry]  # By context id and image.
    plans: dict[Hashable, HitPlan] | None  # They all go whenever one of its entries does.
    unwatch_ref: object  # For an owner of borrowed memory, a weak reference that ends its watches.

    def remember(self, key: Hashable, plan: HitPlan) -> None:
        """Keep a plan. Plans are cheap to make again, so when there are too many, all go."""
        low, high = self.bounds
        most = min(_BASE_PLANS + (high - low) // _OWNER_BYTES_PER_PLAN, _MAX_PLANS)
        if (plans := self.plans) is None or len(plans) >= most:
            self.plans = plans = {}
        plans[key] = plan


def new_owner_ref(owner: object, bounds: Span, on_death: Callable[[int], None]) -> OwnerRef:
    """A reference with no entries yet. The reaper calls `on_death` with the dead owner's id."""
    ref = reaper.on_death(owner, on_death, id(owner), OwnerRef)
    ref.ident, ref.bounds, ref.packed_cost_bytes = id(owner), bounds, 0
    ref.entries, ref.plans = {}, None
    if bounds[1] - bounds[0] >= MIN_WATCH_BYTES and is_borrowed(owner):
        ref.unwatch_ref = weakref.ref(owner, functools.partial(_release_pages, ref.entries))
    return ref


def _release_pages(entries: dict[Any, Entry], _: object) -> None:
    """End a dead owner's watches, since an mmap cannot be resized while a watch splits it.

    The mmap outlives its arrays and may be resized at once, so this cannot wait for the reaper.
    """
    for entry in list(entries.values()):
        entry.monitor.release_pages()


class AddressIndex:
    """Finds the entries over some addresses without scanning all entries.

    Each entry is in one cell of a grid whose cells are at least as wide as the entry. A finalizer
    can add or remove an entry after any call, so no call comes between a look at a cell and a
    change to it.
    """

    def __init__(self) -> None:
        self._grids: dict[int, dict[int, list[Entry]]] = {}  # By the log of their width.

    def _place(self, entry: Entry) -> tuple[dict[int, list[Entry]], int]:
        start, stop = entry.image.bounds
        shift = (stop - start).bit_length()
        return self._grids.setdefault(shift, {}), start >> shift

    def add(self, entry: Entry) -> None:
        grid, cell = self._place(entry)
        alone = [entry]
        if cell in grid:
            grid[cell] += alone
        else:
            grid[cell] = alone

    def remove(self, entry: Entry) -> None:
        """This is safe to repeat."""
        grid, cell = self._place(entry)
        if cell in grid and entry in grid[cell]:
            grid[cell].remove(entry)
        if cell in grid and not grid[cell]:
            del grid[cell]

    def over(self, span: Span) -> Iterator[Entry]:
        for shift, grid in list(self._grids.items()):
            cells = range((span[0] >> shift) - 1, (span[1] >> shift) + 1)
            for cell in cells if len(cells) < len(grid) else list(grid):
                yield from (e for e in [*grid.get(cell, ())] if overlap(span, e.image.bounds))
