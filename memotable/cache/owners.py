"""Finding mirrors: by the object that owns their host memory, and by address."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from memotable.cache.mirror import Mirror
from memotable.cache.view import Route
from memotable.device.release import DeathWatch
from memotable.host import Span
from memotable.host.layout import Layout
from memotable.host.memory import overlap


class Recent(NamedTuple):
    """The view that an owner was last asked for, so that the next such call need not be routed."""

    signature: tuple[Any, ...]
    dtypes: tuple[Any, Any]  # The signature has their ids, which stay theirs while they are here.
    mirror: Mirror
    route: Route
    layout: Layout


class Owner(DeathWatch):
    """The weak reference to an owner. Ids are reused at once, so a hit checks `owner()` too."""

    __slots__ = ("bounds", "credit", "ident", "mirrors", "recent", "unmapper")

    bounds: Span  # The addresses that it owned when its mirrors were made.
    credit: int  # What its sparse views have cost, toward mirroring all that they reach.
    ident: int
    mirrors: dict[tuple[int, Any], Mirror]  # By context id and image.
    recent: Recent | None
    unmapper: object  # For an owner of borrowed memory, a weak reference that ends its watches.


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
