"""Finding mirrors: by the object that owns their host memory, and by address."""

from collections.abc import Hashable, Iterator
from typing import Any

from memotable.cache.entry import Mirror
from memotable.cache.routes import Route
from memotable.concurrency.reaper import DeathWatch
from memotable.detect.monitor import Proof
from memotable.host import Span
from memotable.host.layout import Layout
from memotable.host.memory import overlap
from memotable.sizes import KiB

# A plan takes about 1 KiB, so beyond the first few they add under 1% to their owner's memory.
_FEW_PLANS, _OWNER_BYTES_PER_PLAN, _MOST_PLANS = 8, 128 * KiB, 8192


class Plan:
    """What a call has worked out about a range, for the next call that names it: see hits.py."""

    __slots__ = ("arguments", "layout", "mirror", "nbytes", "proof", "route")

    # Only `calls.ask` sets these two, since the other callers bring their own device memory.
    layout: Layout
    arguments: tuple[Any, ...]  # Its key has their ids, which stay theirs while they are here.

    def __init__(self, mirror: Mirror, route: Route, nbytes: int) -> None:
        self.mirror = mirror
        self.route = route
        self.nbytes = nbytes  # Those of the result.
        self.proof = Proof(route.span)


class Owner(DeathWatch):
    """The weak reference to an owner. Ids are reused at once, so a hit checks `owner()` too."""

    __slots__ = ("bounds", "credit", "ident", "mirrors", "plans", "unmapper")

    bounds: Span  # The addresses that it owned when its mirrors were made.
    credit: int  # What its sparse views have cost, toward mirroring all that they reach.
    ident: int
    mirrors: dict[tuple[int, Any], Mirror]  # By context id and image.
    plans: dict[Hashable, Plan] | None  # They all go whenever one of its mirrors does.
    unmapper: object  # For an owner of borrowed memory, a weak reference that ends its watches.

    def remember(self, key: Hashable, plan: Plan) -> None:
        """Keep a plan. Plans are cheap to make again, so when there are too many, all go."""
        low, high = self.bounds
        most = min(_FEW_PLANS + (high - low) // _OWNER_BYTES_PER_PLAN, _MOST_PLANS)
        if (plans := self.plans) is None or len(plans) >= most:
            self.plans = plans = {}
        plans[key] = plan


class AddressIndex:
    """Finds the mirrors over some addresses without a look at the rest.

    Each mirror is in one cell of a grid that is at least as wide as the mirror. A finalizer can add
    or remove one after any call, so no call comes between a look at a cell and a change to it.
    """

    def __init__(self) -> None:
        self._grids: dict[int, dict[int, list[Mirror]]] = {}  # By the log of their width.

    def _place(self, mirror: Mirror) -> tuple[dict[int, list[Mirror]], int]:
        start, stop = mirror.image.bounds
        shift = (stop - start).bit_length()
        return self._grids.setdefault(shift, {}), start >> shift

    def add(self, mirror: Mirror) -> None:
        grid, cell = self._place(mirror)
        alone = [mirror]
        if cell in grid:
            grid[cell] += alone
        else:
            grid[cell] = alone

    def remove(self, mirror: Mirror) -> None:
        """This is safe to repeat."""
        grid, cell = self._place(mirror)
        if cell in grid and mirror in grid[cell]:
            grid[cell].remove(mirror)
        if cell in grid and not grid[cell]:
            del grid[cell]

    def over(self, span: Span) -> Iterator[Mirror]:
        for shift, grid in list(self._grids.items()):
            cells = range((span[0] >> shift) - 1, (span[1] >> shift) + 1)
            for cell in cells if len(cells) < len(grid) else list(grid):
                yield from (m for m in [*grid.get(cell, ())] if overlap(span, m.image.bounds))
