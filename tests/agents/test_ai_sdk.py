"""The Vercel AI SDK, whose default provider refers to the items of earlier responses."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import scripted

from .conftest import PACKAGES, lack
from .stage import PATIENCE_SECONDS

TEXT = "A long line. " * 20
WRITE = scripted.call("write", text=TEXT)
RULES = [
    scripted.Rule("Copy", "I will read it.\n" + scripted.call("read", path="a.txt")),
    scripted.Rule("was read", ("I will write it.\n" + WRITE[:200], WRITE[200:])),
    scripted.Rule("was written", "It is copied."),
]


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    """The packages are looked for beside the agents, whose `node_modules/.bin` is on the PATH."""
    modules = (Path(folder).parent for folder in os.get_exec_path())
    found = next((folder for folder in modules if (folder / "@ai-sdk/openai").is_dir()), None)
    if not found:
        lack(f"needs node_modules/.bin on the PATH, after npm install {' '.join(PACKAGES)}")
    project = tmp_path_factory.mktemp("project")
    (project / "node_modules").symlink_to(found)
    return shutil.copy(Path(__file__).with_name("ai_sdk.mjs"), project)


@pytest.mark.parametrize("mode", ["generate", "stream"])
def test_it_takes_two_tool_steps_and_answers(script, serve, tmp_path, mode):
    url = serve(scripted.write(tmp_path / "model", RULES), "--backend", "cpu", "--threads", "1")
    environment = {
        "PATH": os.environ["PATH"],
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "none",
    }
    command = ["node", script, mode]
    printed = subprocess.check_output(command, env=environment, timeout=PATIENCE_SECONDS)
    ran = [["read", {"path": "a.txt"}], ["write", {"text": TEXT}]]
    assert json.loads(printed) == {"text": "It is copied.", "ran": ran}
