"""The chat in a terminal."""

import os
import pty
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from select import select

MODEL = Path(__file__).resolve().parent.parent / "fixtures/images/gemma4/bf16.gguf"
PATIENCE_SECONDS = 30


def screen_after(command, keys):
    """What a command shows on a terminal in which `keys` were typed before it started."""
    keyboard, terminal = pty.openpty()
    os.write(keyboard, keys)
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    with subprocess.Popen(command, **streams, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        # Linux fails the read once the command has ended.
        with open(keyboard, "rb", buffering=0) as screen, suppress(OSError):
            while select([screen], [], [], PATIENCE_SECONDS)[0] and (more := screen.read(4096)):
                shown += more
    assert process.returncode == 0, shown
    return shown.decode(errors="replace")


def test_lines_typed_ahead_are_all_answered_and_clear_starts_over(spillway):
    command = [spillway, "run", MODEL, "--backend", "cpu", "--no-state", "--max-tokens", "2"]
    shown = screen_after(command, b"Hi\nHi\n/clear\nHi\n/exit\n")
    first, second, cleared = map(int, re.findall(r"(\d+) prompt tokens", shown))
    assert cleared == first < second
