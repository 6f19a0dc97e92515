"""What every process of a run is told about it, through an environment variable."""

import json
from typing import NamedTuple

from memotable import __version__
from memotable.run.ledger import Address


class Run(NamedTuple):
    limit: str | None
    libraries: tuple[str, ...] | None
    profile: bool
    report: str | None  # The main process writes its report to this absolute path.
    address: Address | None = None  # Without a ledger, child processes are left alone.

    def to_text(self) -> str:
        return json.dumps({"version": __version__, **self._asdict()})

    @classmethod
    def from_text(cls, text: str) -> "Run":
        fields = json.loads(text)
        if (version := fields.pop("version")) != __version__:
            raise RuntimeError(f"it has memotable {__version__}, not {version}")
        return cls(**fields | {"address": fields["address"] and Address(*fields["address"])})
