"""Looking at arbitrary objects without running any of their code.

`isinstance` consults `__class__`, `getattr` runs properties, and comparing or hashing a class runs
its metaclass. So the holder search tests types with `is_a`, keys its tables by `id`, and reads
attributes through the descriptors of built-in types.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from itertools import chain, compress
from operator import call
from types import GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

PACKAGE = __name__.partition(".")[0]
_MAX_NAME_CHARS = 60


def is_a(obj: object, classes: type | tuple[type, ...]) -> bool:
    """`isinstance`, by the object's real type."""
    return issubclass(type(obj), classes)


def field(obj: object, owner: type, name: str) -> Any:
    """The attribute as the built-in class `owner` defines it, whatever a subclass overrides."""
    return vars(owner)[name].__get__(obj)


def truncate(text: str, limit: int = _MAX_NAME_CHARS) -> str:
    """A plain `str` of at most `limit` characters, even if `text` is of a subclass."""
    head = str.__getitem__(text, slice(limit + 1))
    return head if len(head) <= limit else head[: limit - 3] + "..."


def class_name(cls: type) -> str:
    return truncate(field(cls, type, "__name__"))


def class_package(cls: type) -> str:
    """The top-level package that defines the class."""
    try:
        return package_of(field(cls, type, "__module__"))
    except AttributeError:
        return ""


def package_of(module_name: Any) -> str:
    return module_name.partition(".")[0] if type(module_name) is str else ""


def is_our_namespace(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of one of this package's modules, `__main__` included."""
    return any(package_of(dict.get(namespace, k)) == PACKAGE for k in ("__name__", "__package__"))


def module_globals(name: str) -> dict[str, Any]:
    """The globals of a module that is already imported, without loading it if it is lazy."""
    module = sys.modules.get(name)
    namespace = field(module, ModuleType, "__dict__") if is_a(module, ModuleType) else None
    return {} if namespace is None else namespace


def imported_classes(module: str, name: str) -> tuple[type, ...]:
    """The class in a form that `is_a` takes: alone in a tuple, or none if it is not imported."""
    cls = module_globals(module).get(name)
    return (cls,) if isinstance(cls, type) else ()


def tracked_objects(choose: Callable[[Iterator[type]], Iterator[bool]]) -> Iterator[Any]:
    """The objects that the garbage collector tracks, as far as `choose` accepts their types.

    `gc.get_objects` also returns tuples that are still being built, and a thread that resumes
    building one fails if someone else holds it. So fetching, filtering and dropping the list are
    chained. If `choose` maps C code and the caller drains the result in one C call, no other
    thread runs meanwhile.
    """
    everything: list[object] = []
    fetch: Iterator[object] = filter(None, map(everything.extend, map(call, [gc.get_objects])))
    keep = compress(everything, choose(map(type, everything)))
    drop: Iterator[object] = filter(None, map(call, [everything.clear]))
    return chain(fetch, keep, drop)


def _class_dicts(obj: object) -> Iterator[Any]:
    return (field(cls, type, "__dict__") for cls in field(type(obj), type, "__mro__"))


def instance_dict(obj: object) -> dict[Any, Any] | None:
    """The object's own `__dict__`, if it has one that a built-in descriptor gives out."""
    for namespace in _class_dicts(obj):
        descriptor = namespace.get("__dict__")
        if is_a(descriptor, (GetSetDescriptorType, MemberDescriptorType)):
            try:
                # A class may borrow any descriptor under this name; only the real one is inert.
                found = descriptor.__get__(obj) if descriptor.__name__ == "__dict__" else None
            except (AttributeError, TypeError):
                continue
            if is_a(found, dict):
                return found
    return None


def members(obj: object) -> Iterator[tuple[str, object]]:
    """The names and values of `__slots__`, and of the fields that C types expose likewise."""
    for namespace in _class_dicts(obj):
        for descriptor in list(namespace.values()):
            if type(descriptor) is MemberDescriptorType:
                try:
                    yield truncate(descriptor.__name__), descriptor.__get__(obj)
                except (AttributeError, TypeError):
                    continue


def keys_and_values(mapping: dict[Any, Any]) -> list[Any]:
    """Key, value, key, value...: copied in one C call, which no other thread can interrupt."""
    return list(chain.from_iterable(dict.items(mapping)))


def items(mapping: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    flat = keys_and_values(mapping)
    return zip(flat[::2], flat[1::2], strict=True)
