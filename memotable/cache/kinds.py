"""What a call asks of the table. Every kind but `HOOKED` is an explicit call."""

import enum


class CallKind(enum.Enum):
    COPY = "a private copy"
    FILL = "a copy into an array that a library has allocated, by an explicit call"
    # The hook never lends: CuPy has no read-only flag, and PyTorch refuses a read-only interface.
    HOOKED = "a copy into an array that a library has allocated, by the hook"
    SHARED = "the entry's own array"
    LOOKUP = "the entry's own array, if that takes no upload"
    PRESENCE = "only whether a lookup would succeed"


COPY, FILL, HOOKED, SHARED, LOOKUP, PRESENCE = CallKind  # A global is quicker than a member.
FOR_A_LIBRARY = FILL, HOOKED  # The host arrays of these calls are likely to be seen again.
