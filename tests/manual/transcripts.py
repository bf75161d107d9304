"""Follows a page of the manual as a reader would.

A `python` block that begins with `# NAME.py` is saved, a `diff` block edits the last file saved,
and the `$` lines of a `console` block are run. `python -m tests.manual.transcripts [PAGE...]`
writes their real outputs into the pages.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
EXAMPLES = CHECKOUT / "examples"
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
TRANSCRIBED = [page for page in PAGES if "```console" in page.read_text()]
BLOCK = re.compile(r"(?ms)^```(\w+)\n(.*?)^```$")


class Shell:
    """A copy of examples/, with an empty store, no GPU, and this checkout's `autotune` command."""

    def __init__(self, folder):
        self.folder = shutil.copytree(EXAMPLES, folder / "examples")
        programs = folder / "programs"
        programs.mkdir()
        for name, arguments in {"python": "", "autotune": "-m autotune"}.items():
            (programs / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"\n')
            (programs / name).chmod(0o755)
        self.environment = os.environ | {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(CHECKOUT),
            "AUTOTUNE_CACHE_DIR": str(folder / "store"),
            "CUDA_VISIBLE_DEVICES": "",
            "HIP_VISIBLE_DEVICES": "",
        }
        self.environment.pop("TRITON_INTERPRET", None)

    def run(self, command):
        """Return what a command prints, without its progress. It must succeed."""
        words = shlex.split(command.removeprefix("export "))
        if all(re.match(r"\w+=", word) for word in words):
            self.environment |= dict(word.split("=", 1) for word in words)
            return ""
        done = subprocess.run(
            command,
            shell=True,
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        # The summary of `autotune run` is on stderr, since stdout belongs to the program.
        return done.stdout + done.stderr if "autotune run" in command else done.stdout


def apply_diff(diff, file):
    text = file.read_text()
    for hunk in diff.split("\n\n"):
        lines = hunk.splitlines()
        old = "\n".join(line[1:] for line in lines if not line.startswith("+"))
        new = "\n".join(line[1:] for line in lines if not line.startswith("-"))
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    file.write_text(text)


def follow(page, shell):
    """Return the page's text, with the outputs that its commands give now."""
    saved = []

    def follow_block(block):
        language, body = block.groups()
        if language == "python" and (name := re.match(r"# (\w+\.py)\n", body)):
            saved.append(shell.folder / name[1])
            saved[-1].write_text(body)
        elif language == "diff":
            apply_diff(body, saved[-1])
        elif language == "console":
            commands = re.findall(r"(?m)^\$ (.*)", body)
            body = "".join(f"$ {command}\n{shell.run(command)}" for command in commands)
        return f"```{language}\n{body}```"

    return BLOCK.sub(follow_block, page.read_text())


def stable_parts(text):
    """Return the words and sizes of each line of output. Times, winners and verdicts vary."""
    outputs = "".join(body for language, body in BLOCK.findall(text) if language == "console")
    # After "agree", a diff says how the winners differ. A newer Triton prints more of a config.
    outputs = re.sub(r"\b(faster|slower|tie)\b|(?<= agree ).*|, num_ctas: .*", "", outputs)
    return [re.findall(r"\b[MNK]=\d+|\b[A-Za-z]{3,}\b", line) for line in outputs.splitlines()]


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:] or TRANSCRIBED):
        with tempfile.TemporaryDirectory() as folder:
            page.write_text(follow(page, Shell(Path(folder))))
