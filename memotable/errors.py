"""The errors that memotable raises."""


class MemoTableError(Exception):
    """The base of every error that memotable defines.

    It is raised itself for a call on a stream that is capturing a CUDA graph, and when
    `validate="paranoid"` finds a fault.
    """


class OutOfMemoryError(MemoTableError, MemoryError):
    """There is no room, even with everything collectable, pooled or idle gone."""


class UnsupportedArrayError(MemoTableError, TypeError):
    """The object cannot go to a device as it is."""


class FreedError(MemoTableError):
    """A freed buffer or a closed table was used."""


class ForeignPointerError(MemoTableError):
    """A pointer is not the resource's own, was freed already, or cannot be inserted in a table."""


class BackendError(MemoTableError):
    """The driver cannot start or has refused a call, or this process is a forked child."""
