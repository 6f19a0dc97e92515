"""Where device memory comes from. Any object with the members of `Resource` will do."""

from memotable.cuda.resource import Resource
from memotable.memory.resources.caching import CachingResource
from memotable.memory.resources.sources import CupyResource, DriverResource, PoolResource
from memotable.memory.resources.tracking import TrackingResource

__all__ = [
    "CachingResource",
    "CupyResource",
    "DriverResource",
    "PoolResource",
    "Resource",
    "TrackingResource",
]
