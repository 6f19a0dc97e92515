"""What `memotable.torch.as_tensor` and `memotable.jax.device_put` share."""

import functools
from typing import Any, NamedTuple

from memotable.api import MemoTable, default_table, store_of
from memotable.cache.calls import fill
from memotable.cache.store import Store
from memotable.cuda.context import Context
from memotable.errors import MemoTableError
from memotable.hook.copies import DeclinedError, in_context, on_own_stream
from memotable.host import Array, Span
from memotable.host.layout import Layout
from memotable.libraries.inputs import as_host_array, find_owner

OWN_STREAM = object()  # This stands for memotable's own, and the copy is then waited for.


def open_store(table: MemoTable | None) -> Store:
    if table is not None and not isinstance(table, MemoTable):
        raise TypeError(f"table must be a MemoTable or None, not {type(table).__name__}")
    store = store_of(default_table() if table is None else table)
    store.check_open()
    return store


class HostArray(NamedTuple):
    array: Array
    owner: object
    bounds: Span

    @classmethod
    def of(cls, a: Any) -> "HostArray":
        host = as_host_array(a)
        return cls(host, *find_owner(a, host))

    def send(self, store: Store, layout: Layout, ptr: int, device: int, stream: Any) -> None:
        """Fill the dense array at `ptr` through the table."""

        def work(context: Context) -> None:
            queue = functools.partial(fill, store, context, *self, layout, ptr)
            if stream is OWN_STREAM:
                on_own_stream(context, queue)
            else:
                queue(context.resolve(stream))

        try:
            if layout.nbytes:
                in_context(store.backend, device, work)
        except DeclinedError:
            raise MemoTableError(
                "a context of your own is current, and this library works in the primary one: "
                "leave it first"
            ) from None
