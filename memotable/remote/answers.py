"""The report and the reclaim, from a thread that has no context of its own.

Such a thread would be given device 0's primary context, which takes hundreds of MiB in a process
that uses another device, or none. So the work runs in a context that exists already.
"""

from contextlib import ExitStack

from memotable._native import loader
from memotable.api import reclaim
from memotable.cache.store import open_stores
from memotable.concurrency.interrupts import ignoring
from memotable.cuda.backends import get_backend
from memotable.cuda.context import Backend, all_backends
from memotable.diagnostics.report import Report, make_report
from memotable.errors import BackendError
from memotable.libraries.memory import devices_of, of_all_libraries
from memotable.remote.protocol import RemoteError, Request

_NOTHING_HELD = "nothing to reclaim: memotable and the libraries that it knows use no device there"


def answer(request: Request) -> str:
    """A report's JSON, or the text of a `reclaim` on each device in use."""
    if request.command == "report":
        return report_in_existing_contexts().to_json()
    return _reclaim(request.evict, request.caches)


def report_in_existing_contexts() -> Report:
    with ignoring(BackendError), ExitStack() as stack:  # An error may have spoilt the context.
        if in_use := _enter_contexts(stack):
            return make_report(list(in_use), None, holders=True)
    return make_report([], open_stores(), holders=True)


def _reclaim(evict: bool, caches: bool) -> str:
    if not loader.why_unavailable() and loader.engine().is_capturing():
        raise RemoteError("it is capturing a CUDA graph, which that could break: try again")
    with ExitStack() as stack:
        if not (in_use := _enter_contexts(stack)):
            return _NOTHING_HELD
        backend, texts = next(iter(in_use)), []  # Any others are a test's emulators.
        for handle in in_use[backend]:
            with backend.driver.pushed(handle):
                texts.append(str(reclaim(evict=evict, caches=caches)))
        return "\n".join(texts)


def _enter_contexts(stack: ExitStack) -> dict[Backend, list[int]]:
    """The handles of each backend that is in use. The first of each is made current."""
    if devices_of(of_all_libraries()) or _devices_of_native_code():
        get_backend()  # The hook starts it only at the first large upload.
    found = {backend: _handles(backend) for backend in all_backends() if not backend.driver.forked}
    in_use = {backend: handles for backend, handles in found.items() if handles}
    for backend, handles in in_use.items():
        stack.enter_context(backend.driver.pushed(handles[0]))
    return in_use


def _handles(backend: Backend) -> list[int]:
    """One live context on each device in use: the primary one, if that is among them."""
    contexts = sorted(backend.contexts.copy().values(), key=lambda context: context.primary)
    handles = {c.device.ordinal: c.info.handle for c in contexts if c.check_alive()}
    native = _devices_of_native_code() if backend.name == "cuda" else set()
    for device in devices_of(backend.framework.libraries) | native:
        handles[device] = backend.driver.primary_handle(device)
    return [handles[device] for device in sorted(handles)]


def _devices_of_native_code() -> set[int]:
    """Those with a primary context, as far as the hook has seen any allocation."""
    if loader.why_unavailable() or not any(loader.engine().bytes_asked()):
        return set()
    return set(loader.engine().active_devices())
