"""The main process of a run. Like a worker, it joins once it imports a GPU library or memotable."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from memotable import __version__
from memotable.interrupts import reraise_interrupt
from memotable.workers.ledger import Ledger
from memotable.workers.package import defer_package
from memotable.workers.startup._memotable_startup import WATCHED, after_import

if TYPE_CHECKING:
    from memotable.workers.member import Member

_VARIABLE = "MEMOTABLE_RUN"
_STARTUP = str(Path(__file__).absolute().with_name("startup"))


class Settings(NamedTuple):
    limit: str | None
    libraries: tuple[str, ...] | None
    profile: bool


class Leader:
    """If there is a ledger, the Pythons that this process starts will join the run too."""

    def __init__(self, settings: Settings, ledger: Ledger | None) -> None:
        self.settings = settings
        self.ledger = ledger
        self.member: Member | None = None
        self._failure = "memotable's import hook did not see the library's import end"
        self._pid = os.getpid()
        if ledger is None:
            os.environ.pop(_VARIABLE, None)
        else:
            run = {"version": __version__, "address": ledger.address, "settings": settings}
            os.environ[_VARIABLE] = json.dumps(run)
            path = os.environ.get("PYTHONPATH")
            os.environ["PYTHONPATH"] = f"{_STARTUP}{os.pathsep}{path}" if path else _STARTUP
        defer_package()
        after_import(self._join)

    def why_left_alone(self) -> str | None:
        return self._failure if self.member is None and sys.modules.keys() & WATCHED else None

    def _join(self) -> None:
        """This runs inside the program's own import, which must not fail, or a forked child's."""
        is_worker = os.getpid() != self._pid
        if is_worker and self.ledger is None:
            return
        try:
            from memotable.workers.member import Member

            self.member = Member(self.settings, self.ledger)
        except Exception as error:
            reraise_interrupt(error)
            self._failure = str(error)
            if is_worker and self.ledger is not None:
                self.ledger.note("unhooked", self._failure)
        else:
            if is_worker:
                self.member.recorder.record_traffic()
