import sys

import pytest

from gpufleet.cli.main import main
from gpufleet.importers.draft import Choices
from gpufleet.importers.formats import import_text
from gpufleet.plan.checks import checked_fleet


@pytest.fixture
def imported(tmp_path):
    """Imports a text and loads the result as any command would. Gives the fleet and the notes."""

    def imported(text, **choices):
        draft = import_text(text, "source", Choices(**choices))
        (tmp_path / "imported.yaml").write_text(draft.text())
        return checked_fleet([str(tmp_path / "imported.yaml")]), "\n".join(draft.notes)

    return imported


@pytest.fixture
def gpufleet(tmp_path, monkeypatch, capsys):
    """The command in this process, in an empty folder. Gives its status and both outputs."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["gpufleet", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUFLEET_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return run
