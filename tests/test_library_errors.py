"""A program that uses the library has no flags, so the library's messages name none."""

import re
from pathlib import Path

CRATES = Path(__file__).parent.parent / "crates"
WITH_FLAGS = {"cli", "server", "xtask"}
FLAG_IN_TEXT = re.compile(r'^(?!\s*//).*"[^"\n]*[ `]--[a-z].*', re.MULTILINE)


def flags_in(crate: Path) -> list[str]:
    files = (crate / "src").rglob("*.rs")
    return [line for file in files for line in FLAG_IN_TEXT.findall(file.read_text())]


def test_only_the_command_and_the_server_name_flags():
    assert flags_in(CRATES / "cli")
    library = (crate for crate in CRATES.iterdir() if crate.name not in WITH_FLAGS)
    assert [line for crate in library for line in flags_in(crate)] == []
