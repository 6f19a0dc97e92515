"""Finding entries: by the object that owns their host memory, and by address."""

from collections.abc import Hashable, Iterator
from typing import Any

from memotable.cache.entry import Entry
from memotable.cache.routes import Route
from memotable.concurrency.reaper import DeathWatch
from memotable.detect.monitor import Proof
from memotable.host import Span
from memotable.host.layout import Layout
from memotable.host.memory import overlap
from memotable.sizes import KiB

# A plan takes about 1 KiB, so beyond the first few they add under 1% to their owner's memory.
_FEW_PLANS, _OWNER_BYTES_PER_PLAN, _MAX_PLANS = 8, 128 * KiB, 8192


class HitPlan:
    """What a call has worked out about a range, for the next call that names it: see hits.py."""

    __slots__ = ("arguments", "entry", "layout", "nbytes", "proof", "route")

    # Only `calls.ask` sets these two, since the other callers bring their own device memory.
    layout: Layout
    arguments: tuple[Any, ...]  # Its key has their ids, which stay theirs while they are here.

    def __init__(self, entry: Entry, route: Route, nbytes: int) -> None:
        self.entry = entry
        self.route = route
        self.nbytes = nbytes  # Those of the result.
        self.proof = Proof(route.span)


class Owner(DeathWatch):
    """The weak reference to an owner. Ids are reused at once, so a hit checks `owner()` too."""

    __slots__ = ("bounds", "credit", "entries", "ident", "plans", "unmapper")

    bounds: Span  # The addresses that it owned when its entries were made.
    credit: int  # What its sparse views have cost, toward caching all that they reach.
    ident: int
    entries: dict[tuple[int, Any], Entry]  # By context id and image.
    plans: dict[Hashable, HitPlan] | None  # They all go whenever one of its entries does.
    unmapper: object  # For an owner of borrowed memory, a weak reference that ends its watches.

    def remember(self, key: Hashable, plan: HitPlan) -> None:
        """Keep a plan. Plans are cheap to make again, so when there are too many, all go."""
        low, high = self.bounds
        most = min(_FEW_PLANS + (high - low) // _OWNER_BYTES_PER_PLAN, _MAX_PLANS)
        if (plans := self.plans) is None or len(plans) >= most:
            self.plans = plans = {}
        plans[key] = plan


class AddressIndex:
    """Finds the entries over some addresses without a look at the rest.

    Each entry is in one cell of a grid that is at least as wide as the entry. A finalizer can add
    or remove one after any call, so no call comes between a look at a cell and a change to it.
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
                yield from (m for m in [*grid.get(cell, ())] if overlap(span, m.image.bounds))
