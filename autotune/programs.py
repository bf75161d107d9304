"""Running other people's programs: vendor tools under a time limit, and users' workloads."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import InputError

_CAUSES = (
    r"LLVM ERROR.*",
    r"Memory access fault.*",
    r"Assertion .*",
    r"Tensile::FATAL.*",
    r"(?m)^\w*(Error|Exception)\b.*",
    r"(?<=error: ).*",
)

# The watcher ends the whole process group once our end of its pipe closes. So no grandchild keeps
# the GPU busy after a time-out, or after this process is killed.
_WATCHED = 'exec 3<&0 </dev/null; (read -r _ <&3; kill -KILL 0) & exec "$@" 3<&-'


@dataclass(frozen=True)
class Finished:
    output: str
    errors: str
    status: int | None
    """None if the time limit ended it."""
    limit: float

    @property
    def failure(self) -> str | None:
        if self.status is None:
            return f"stopped at the limit of {self.limit:g} s"
        return describe_exit(self.status, f"{self.errors}\n{self.output}") if self.status else None


def run_tool(
    command: Sequence[str | Path],
    seconds: float,
    environment: Mapping[str, str] | None = None,
    log: Path | None = None,
) -> Finished:
    """Run a program to its end or to the limit. Its output goes to `log` as it comes, if given."""
    with (
        log.open("w+b") if log else tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "sh", *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output if log else errors,
            start_new_session=True,
        ) as process,
    ):
        status = None
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(seconds)
        process.communicate()
        output.seek(0)
        errors.seek(0)
        texts = [stream.read().decode(errors="replace") for stream in (output, errors)]
    return Finished(texts[0], texts[1], status, seconds)


def run_workload(command: Sequence[str], environment: Mapping[str, str]) -> int | None:
    """Run a user's command with its output on stderr. Returns None if the user stopped it.

    A server runs until it is stopped, and what it logged until then is the result.
    """
    stopped = False

    def stop(number: int, frame: object) -> None:
        nonlocal stopped
        stopped = True
        if number == signal.SIGTERM:  # The terminal sends Ctrl-C to both of us.
            process.terminate()

    try:
        process = subprocess.Popen(command, env=environment, stdout=sys.stderr)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        status = process.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return None if stopped else status


def environment_without(*prefixes: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


def cause_in(log: str) -> str | None:
    """The line of a process's output that most likely says what went wrong."""
    for pattern in _CAUSES:
        if match := re.search(pattern, log):
            return match[0].strip()[:300]
    return None


def describe_exit(code: int, log: str) -> str:
    names = {-each.value: each.name for each in signal.Signals}  # Real-time signals have none.
    ending = names.get(code, f"signal {-code}") if code < 0 else f"exit status {code}"
    return f"{ending}: {cause}" if (cause := cause_in(log)) else ending
