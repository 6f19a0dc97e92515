"""The objects that no root leads to: those that C code holds, and garbage.

They are told apart as the collector does it, without collecting: an object with more references
than the other unreached objects account for is held from outside.
"""

import gc
import sys
from collections.abc import Iterator
from itertools import repeat
from operator import is_, is_not
from types import CellType

import numpy as np

from memotable.diagnostics.search.addresses import AddressSet, Objects, addresses, object_array
from memotable.diagnostics.search.walk import BOUNDARY, CONTAINER, INNER, OURS, TRACEBACK, Walk
from memotable.libraries import peek

_BATCH_OBJECTS = 8192
_GENERIC_TYPE_IDS = [id(cls) for cls in (dict, list, tuple, set, CellType)]


def unreached(walk: Walk) -> Objects:
    """Every object that the GC tracks and the walk has not seen."""
    # A tuple may be under construction, so tuples are found through what refers to them.
    tracked = object_array(peek.tracked_objects(lambda types: map(is_not, types, repeat(tuple))))
    found = [batch[walk.seen.lacks(addresses(batch))] for batch in _batches(walk, tracked)]
    tuples = AddressSet()
    frontier = np.concatenate(found)
    while len(frontier):
        level = [object_array(())]
        for children in _children(walk, frontier):
            children = children[walk.seen.lacks(addresses(children))]
            children = children[np.fromiter(map(is_, map(type, children), repeat(tuple)), bool)]
            level.append(children[tuples.add_all(addresses(children))])
        frontier = np.concatenate(level)
        found.append(frontier)
    return np.concatenate(found)


def held_from_outside(walk: Walk, objects: Objects) -> Objects:
    """The objects that something outside `objects` refers to.

    This compares reference counts, so the search must hold them only through that array.
    """
    ids = addresses(objects)
    order = ids.argsort()
    ids = np.append(ids[order], np.iinfo(np.intp).max)
    inside = np.zeros(len(ids), np.intp)
    for children in _children(walk, objects):
        wanted = addresses(children)
        at = ids.searchsorted(wanted)
        np.add.at(inside, at[ids[at] == wanted], 1)
        del children  # It would add to the counts below.
    (ours,) = map(sys.getrefcount, object_array([object()]))
    counts = np.fromiter(map(sys.getrefcount, objects), np.int64, len(objects))
    held: Objects = objects[order[counts[order] - ours > inside[:-1]]]
    return held


def in_naming_order(walk: Walk, objects: Objects) -> Iterator[list[object]]:
    """Groups of roots, best named first: `<Node>.data` says more than `<dict>['data']`."""
    ranks = [np.empty(0, np.intp)]
    for batch in _batches(walk, objects):
        traits = walk.traits_of(batch)
        type_ids = addresses(object_array(map(type, batch), len(batch)))
        is_generic = np.isin(type_ids, _GENERIC_TYPE_IDS)
        walk.held_by_us += batch[traits & OURS != 0].tolist()
        left_out = traits & (OURS | INNER) != 0  # An inner part is held by its array's C code.
        is_plain = traits & ~(TRACEBACK | BOUNDARY) == CONTAINER
        ranks.append(np.select([left_out, ~is_plain, is_generic], [3, 2, 1], 0))
    rank = np.concatenate(ranks)
    for group in range(3):
        yield objects[rank == group].tolist()


def _batches(walk: Walk, objects: Objects, size: int = _BATCH_OBJECTS) -> Iterator[Objects]:
    for at in range(0, len(objects), size):
        walk.check_time()
        yield objects[at : at + size]


def _children(walk: Walk, objects: Objects) -> Iterator[Objects]:
    for batch in _batches(walk, objects):
        children = gc.get_referents(*batch.tolist())
        yield from _batches(walk, object_array(children, len(children)), AddressSet.MAX_BATCH)
