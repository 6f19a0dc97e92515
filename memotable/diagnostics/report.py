"""`Report`: one snapshot, in three forms.

The rest of the package is imported only when a report is made or shown, as few programs do either.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memotable.diagnostics import collector

if TYPE_CHECKING:
    from memotable.cache.store import Store
    from memotable.cuda.context import Backend

_SEARCH_TIMEOUT_S = 5.0
_METHOD_BY_SUFFIX = {".txt": "__str__", ".json": "to_json", ".html": "to_html", ".htm": "to_html"}


@dataclass(frozen=True, repr=False)
class Report:
    """A snapshot of what is on the device, and who keeps it there.

    Get one from `memotable.report` or `MemoTable.report`, and print it for the text form. It keeps
    none of the arrays that it describes alive.
    """

    _json: str

    def to_dict(self) -> dict[str, Any]:
        """Return the report's data in a new, JSON-safe dict.

        "holders" is a list of `{"path", "nbytes", "arrays", "parts", "also_held_by"}`, largest
        first. "parts" are a holder's largest members, and "also_held_by" the paths of the other
        holders that must let go too. "transfers" has an item for each source line and direction.
        "schema" changes if a key's meaning does.
        """
        data: dict[str, Any] = json.loads(self._json)
        return data

    def to_json(self) -> str:
        """Return the data of `to_dict` as JSON text."""
        return self._json

    def to_html(self) -> str:
        """Return the report as one HTML page, with no script and no external resource."""
        from memotable.diagnostics.html import render_html

        return render_html(self.to_dict())

    def since(self, earlier: "Report") -> "Report":
        """Return a `Report` of what has grown since `earlier`, and what was copied meanwhile.

        Args:
            earlier: An earlier report of this process.

        Raises:
            ValueError: `earlier` is the later of the two, or either came from `since`.
        """
        from memotable.diagnostics.growth import growth

        if not isinstance(earlier, Report):
            raise TypeError(f"since takes an earlier Report, not {type(earlier).__name__}")
        return Report(json.dumps(growth(self.to_dict(), earlier.to_dict())))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to a file, replacing any that is there.

        Args:
            path: The file's name. Its extension picks the form: .txt, .json or .html.

        Raises:
            ValueError: The extension names no form.
        """
        text = getattr(self, form_for(path))()
        Path(path).write_text(text.removesuffix("\n") + "\n", encoding="utf-8")

    def __str__(self) -> str:
        from memotable.diagnostics.text import render_text

        return render_text(self.to_dict())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return self.to_html()


def form_for(path: str | os.PathLike[str]) -> str:
    """The name of the `Report` method that renders a file with this extension."""
    if (form := _METHOD_BY_SUFFIX.get(Path(path).suffix.lower())) is None:
        raise ValueError(f"a report's name must end in .txt, .json or .html, unlike {str(path)!r}")
    return form


def make_report(backends: "list[Backend]", only: "list[Store] | None", holders: bool) -> Report:
    """A report on the tables in `only`, or on all the open ones of `backends`."""
    with collector.paused():
        from memotable.diagnostics.gather import gather

        data = gather(backends, only, _SEARCH_TIMEOUT_S if holders else None)
        return Report(json.dumps(data, check_circular=False))
