"""aider, which has an environment of its own because it pins its dependencies."""

import os
import subprocess
from pathlib import Path

import scripted

from .conftest import require
from .stage import PATIENCE_SECONDS, refusing_proxy

PACKAGE = Path(__file__).with_name("aider.txt").read_text().strip()
EDITED = 'print("Hello")\n'
RULES = [scripted.Rule("Say hello", f"greet.py\n```\n{EDITED}```\n")]
QUIET = "--no-git --no-check-update --no-analytics --no-show-model-warnings --no-auto-lint"


def test_it_edits_a_file(serve, tmp_path):
    require("aider", PACKAGE.partition("==")[2], f"pipx install {PACKAGE}")
    url = serve(scripted.write(tmp_path / "model", RULES), "--backend", "cpu", "--threads", "1")
    (tmp_path / "greet.py").write_text("pass\n")
    command = ["aider", "--model", "openai/local", *QUIET.split(), "-m", "Say hello", "greet.py"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "OPENAI_API_KEY": "none"}
    # It asks GitHub for the prices of models.
    with refusing_proxy() as proxy:
        environment["https_proxy"] = f"http://127.0.0.1:{proxy.server_address[1]}"
        environment["OPENAI_API_BASE"] = f"{url}/v1"
        subprocess.run(
            command,
            env=environment,
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            timeout=PATIENCE_SECONDS,
            check=True,
        )
    assert (tmp_path / "greet.py").read_text() == EDITED
