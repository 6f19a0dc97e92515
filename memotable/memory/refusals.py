"""Why an allocation was refused, and so what could help."""

from memotable.cuda.context import Context
from memotable.cuda.device import Cache
from memotable.cuda.framework import Cap
from memotable.cuda.resource import ManagedResource, Resource, chain, is_ours
from memotable.sizes import MiB

_CUPY_ROUNDING_BYTES = 512  # CuPy's pool rounds requests up to a multiple of this.
# A pool may need this much of the device beyond what it was asked for.
_POOL_GROWTH_BYTES = 64 * MiB


class Refusal:
    """One refused request. A resource of None stands for the library's current allocator.

    Each method looks at the limits and the device afresh.
    """

    def __init__(self, context: Context, resource: Resource | None, nbytes: int) -> None:
        self._context = context
        self._resource = resource
        self.nbytes = nbytes

    def _caps(self) -> list[Cap]:
        if self._resource is not None:
            return _caps_of(self._resource)
        return [cap] if (cap := self._context.framework.cap_of()) else []

    def is_hopeless(self) -> bool:
        """Whether the request would be refused even if nothing else were allocated.

        Nothing is evicted or collected for such a request.
        """
        return self.nbytes > min([self._context.device.total, *(c.limit for c in self._caps())])

    def cap(self) -> Cap | None:
        """The limit that stands in the way, if there is one."""
        nbytes = self.nbytes + _CUPY_ROUNDING_BYTES
        return next((cap for cap in self._caps() if cap.used + nbytes > cap.limit), None)

    def helpful_caches(self) -> list[Cache]:
        """The caches whose entries hold the kind of memory that is lacking."""
        caches = self._context.device.caches
        if (cap := self.cap()) is not None:
            return [c for c in caches if any(o.holder is cap.holder for o in _caps_of(c.resource))]
        if self._resource is None or _is_from_driver(self._resource) or self._device_is_short():
            return caches
        # A user's allocator has hit a limit that we cannot see. Only such allocators can share it.
        return [c for c in caches if c.resource is not None and not _is_from_driver(c.resource)]

    def _device_is_short(self) -> bool:
        free, total = self._context.driver.mem_info()
        return free < self.nbytes + min(_POOL_GROWTH_BYTES, total // 16)


def _caps_of(resource: Resource | None) -> list[Cap]:
    links = [] if resource is None else chain(resource)
    return [cap for link in links if isinstance(link, ManagedResource) and (cap := link.cap())]


def _is_from_driver(resource: Resource) -> bool:
    source = chain(resource)[-1]
    return isinstance(source, ManagedResource) and source.from_driver and is_ours(resource)
