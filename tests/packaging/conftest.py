import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import BUILD, ROOT, scratch

CACHE = Path(os.environ.get("CACHE", BUILD / "cache"))
# Enough for the harness, and quick to build.
MODULES = "--with-compat --with-threads --with-file-aio"


def sh(command, cwd=None, **environment):
    """Runs a command line as a user would type it, and returns all that it printed."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "BUILD"))}
    done = subprocess.run(
        command, shell=True, cwd=cwd, env=env | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout


def new_directory():
    path = Path(tempfile.mkdtemp(dir=scratch().name))
    path.chmod(0o755)
    return path


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def source(version="1.28.3"):
    return Path(sh(f"{ROOT}/scripts/nginx-source {version} {CACHE}/sources 2>/dev/null").strip())


@pytest.fixture
def tree():
    """A user's own copy of nginx."""
    return Path(shutil.copytree(source(), new_directory() / "nginx"))
