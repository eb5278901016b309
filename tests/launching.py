"""Start commands under `leanstep run`."""

import os
import site
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

LEANSTEP_RUN = [sys.executable, "-m", "leanstep", "run"]


def launch(*words, variables=None, **options):
    """The finished `leanstep run WORDS`."""
    # Importing bitsandbytes can ask the Hugging Face hub for a kernel.
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", **(variables or {})}
    command = [*LEANSTEP_RUN, *map(str, words)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, **options)


def launch_script(folder, source, *options, python=sys.executable):
    """Run a script that can import the tests' helpers, and return the launcher's lines. It must succeed."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    variables = {"PYTHONPATH": str(Path(__file__).parent)}
    done = launch(*options, "--", python, script, variables=variables, cwd=folder)
    assert done.returncode == 0, done.stderr
    return launcher_lines(done)


def launcher_lines(done):
    prefix = "leanstep run: "
    return [line.removeprefix(prefix) for line in done.stderr.splitlines() if line.startswith(prefix)]


def bare_python(folder):
    """A Python with only the standard library, and its folder for packages."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    return folder / "bin" / "python", packages


def python_without(prefixes, folder):
    """A Python with all our packages but those whose names begin with these prefixes."""
    python, packages = bare_python(folder)
    for source in map(Path, site.getsitepackages()):
        for entry in source.glob("*"):
            if not (entry.name.startswith(prefixes) or (packages / entry.name).exists()):
                (packages / entry.name).symlink_to(entry)
    return python
