"""Running pytest with the plugin in a new interpreter, whether or not it is installed."""

import textwrap
from xml.etree import ElementTree

from support import start_python


class Run:
    """`outcomes` has "passed", "failure", "error" or "skipped" by test, and `texts` the reasons."""

    def __init__(self, folder, files, *arguments, **environment):
        for name, source in {"pytest.ini": "[pytest]\nfilterwarnings = error", **files}.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(textwrap.dedent(source))
        command = "-m", "pytest", "-p", "_memotable_pytest", "--strict-markers", "--junitxml=r.xml"
        environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", **environment}
        done = start_python(*command, *arguments, cwd=folder, **environment)
        self.status, self.output = done.returncode, done.stdout + done.stderr
        self.outcomes, self.texts = {}, {}
        if (folder / "r.xml").exists():
            for case in ElementTree.parse(folder / "r.xml").iter("testcase"):
                name = case.get("name").removeprefix("test_")
                self.outcomes[name] = "+".join(child.tag for child in case) or "passed"
                self.texts[name] = "".join(child.text or "" for child in case)

    def leaks(self):
        """For each test that failed for a leak, its lines such as "2.0 MiB is held by m.kept"."""
        return {
            name: [line.strip() for line in text.splitlines() if " is held by " in line]
            for name, text in self.texts.items()
            if "on the device, over the limit" in text
        }

    def others(self):
        """The outcome of each test that neither passed nor leaked."""
        leaks = self.leaks()
        return {n: o for n, o in self.outcomes.items() if o != "passed" and n not in leaks}
