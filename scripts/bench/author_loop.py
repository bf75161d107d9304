"""Whether `diff`, `explain` and `recheck` find planted faults and no others, and how soon.

Run as `python -m scripts.bench.author_loop [PART...]`. It copies two kernels into a temporary git
repository, and starts with nothing compiled and nothing stored. All runs in one process and with
no isolation, so no time includes the start of Python or of a helper.
"""

import argparse
import contextlib
import io
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import autotune
from autotune.cli.main import build_app
from autotune.device.fork_server import start_helpers
from autotune.jobs.results import Diff

BEGAN = time.perf_counter()
LOSS, REGRESSION = 0.05, 0.15

DELAY = """

@triton.jit(do_not_specialize=["steps"])
def delay(sink, steps):
    value = tl.full([], 1.0, tl.float32)
    for _ in range(steps):
        value = tl.sqrt(value + 1.0)
    tl.store(sink, value)
"""
"""A loss of any size, that leaves the results as they are. It comes last, so no line moves."""

Edit = tuple[str, str]


@dataclass(frozen=True)
class Subject:
    file: str
    shapes: tuple[str, ...]
    """The first is for the trials. It is long enough for a launch to cost less than 5% of it."""
    tensor: str
    harmless: Edit
    wrong: Edit
    healthy: tuple[tuple[str, int], ...]
    spilling: tuple[tuple[str, int], ...]
    """What differs from the healthy config."""
    with_programs: Callable[[int], str]
    """A shape for which the healthy config launches this many."""
    misaligned: Edit

    def edited(self, name: str, *edits: Edit, tail: str = "") -> str:
        """Writes a copy of the committed file, and gives its workload's name."""
        text = (Path(__file__).parent / self.file).read_text()
        for old, new in edits:
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        (path := Path(f"{name}{self.file}")).write_text(text + tail)
        return f"{path}:run"

    def delayed(self, steps: int) -> str:
        line = "    knobs = config.all_kwargs()\n"
        launch = f"    delay[1,]({self.tensor}.new_empty(1, dtype=torch.float32), {steps})\n"
        return self.edited(f"delayed_{steps}_", (line, launch + line), tail=DELAY)

    def diff(self, new: str, trials: int | None = None) -> Diff:
        shapes = self.shapes if trials is None else self.shapes[:1] * trials
        old = f"HEAD:{self.file}:run" if shutil.which("git") else f"old_{self.file}:run"
        return autotune.diff(old, new, shapes, isolate=False)


SUBJECTS = {
    "attention": Subject(
        "attention.py",
        shapes=(
            "heads=32,tokens=2048,context=2048",
            "heads=32,tokens=1024,context=1024",
            "heads=64,tokens=16,context=2048",
            "heads=20,tokens=640,context=3072",
        ),
        tensor="q",
        harmless=(
            "tl.exp(scores - new_peak[:, None])",
            "tl.exp2((scores - new_peak[:, None]) * 1.442695)",
        ),
        wrong=("weight * decay + tl.sum(shares, 1)", "weight + tl.sum(shares, 1)"),
        healthy=(("QUERIES", 64), ("KEYS", 64), ("num_warps", 4), ("num_stages", 2), ("SPLITS", 1)),
        spilling=(("QUERIES", 128), ("KEYS", 128), ("num_stages", 1)),
        with_programs=lambda count: f"heads={count},tokens=64,context=1024",
        misaligned=(
            "    attention(q, k, v, t",
            "    k, v = (t.new_empty(t.numel() + 1)[1:].view_as(t).copy_(t) for t in (k, v))\n"
            "    attention(q, k, v, t",
        ),
    ),
    "gemm": Subject(
        "plain_gemm.py",
        shapes=("4096x4096x2560", "2048x2048x2048", "64x8192x4096", "512x4096x4096"),
        tensor="x",
        harmless=("total = tl.dot(left, right, total)", "total += tl.dot(left, right)"),
        wrong=("range(0, K, DEPTH)", "range(0, K - DEPTH, DEPTH)"),
        healthy=(
            ("ROWS", 128),
            ("COLUMNS", 128),
            ("DEPTH", 32),
            ("num_warps", 8),
            ("num_stages", 2),
        ),
        spilling=(("COLUMNS", 256), ("num_warps", 4)),
        with_programs=lambda count: f"{128 * count}x128x2048",
        misaligned=("    x, w = (", "    K += 1\n    x, w = ("),
    ),
}


def say(subject: Subject, text: str) -> None:
    print(f"[{time.perf_counter() - BEGAN:5.1f} s] {subject.file}: {text}", flush=True)


def command(*arguments: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        build_app(arguments[0])([*arguments], "autotune", standalone_mode=False)


@contextlib.contextmanager
def store(name: str) -> Iterator[None]:
    before = os.environ["AUTOTUNE_CACHE_DIR"]
    os.environ["AUTOTUNE_CACHE_DIR"] = str(Path(name).absolute())
    try:
        yield
    finally:
        os.environ["AUTOTUNE_CACHE_DIR"] = before


@cache
def tune_cold(subject: Subject) -> float:
    """Gives the seconds that it took, and leaves the table."""
    tune = partial(command, "tune", subject.edited(""), "--no-isolate")
    with store("warm-up"):  # What torch and the vendor's library load once is no part of it.
        tune(subject.shapes[0], "--budget=1")
    began = time.perf_counter()
    tune(*subject.shapes)
    seconds = time.perf_counter() - began
    command("cache", "export", f"{subject.file}.json", subject.file.removesuffix(".py"))
    say(subject, f"{len(subject.shapes)} shapes tuned cold in {seconds:.1f} s")
    return seconds


@cache
def steps_for_loss(subject: Subject) -> int:
    """The delay that costs nearest 5%, by the secant method."""
    tune_cold(subject)
    losses: dict[int, float] = {}

    def miss(steps: int) -> float:
        if steps not in losses:
            losses[steps] = 1 / (subject.diff(subject.delayed(steps), 2).speedup or 1) - 1
        return abs(losses[steps] - LOSS)

    miss(steps := 150), miss(far := 1500)
    per_step = max(losses[far] - losses[steps], 0.01) / (far - steps)
    for _ in range(3):
        if miss(steps) > 0.003:
            miss(steps := max(1, round(steps + (LOSS - losses[steps]) / per_step)))
    say(subject, "a delay's steps cost " + ", ".join(f"{n}: {x:.1%}" for n, x in losses.items()))
    return min(losses, key=miss)


def edit(subject: Subject, options: argparse.Namespace) -> None:
    cold, began = tune_cold(subject), time.perf_counter()
    found = subject.diff(subject.edited("", subject.harmless))
    seconds = time.perf_counter() - began
    verdicts = ", ".join(f"{each.gain or each.failure} ({each.outputs})" for each in found)
    say(subject, f"diff after an edit: {seconds:.1f} s, {seconds / cold:.2f} of cold; {verdicts}")


def wrong(subject: Subject, options: argparse.Namespace) -> None:
    tune_cold(subject)
    (found,) = subject.diff(subject.edited("", subject.wrong), 1)
    say(subject, f"a wrong edit is judged {found.verdict}: {found.failure}")


def explain(subject: Subject, options: argparse.Namespace) -> None:
    cu_count, healthy = autotune.current_target().cu_count, dict(subject.healthy)
    plain, full = subject.edited(""), subject.with_programs(cu_count)
    cases = {
        "no fault": (plain, full, healthy),
        "one program over a wave": (plain, subject.with_programs(cu_count + 1), healthy),
        "unaligned loads": (subject.edited("misaligned_", subject.misaligned), full, healthy),
        "a spilling tile": (plain, full, healthy | dict(subject.spilling)),
    }
    for number, (fault, (kernel, shape, config)) in enumerate(cases.items()):
        space = autotune.Space({name: [value] for name, value in config.items()})
        with store(f"explain-{number}"), failure_shown(subject, fault):
            (found,) = autotune.explain(kernel, shape, space=space, isolate=False)
            causes = [finding.cause for finding in found.findings]
            say(subject, f"explain, {fault}: {found.us:.1f} us, names {causes}")
            for line in [*(each.text for each in found.findings), found.roofline, *found.launches]:
                print(f"          {line}", flush=True)


def recheck(subject: Subject, options: argparse.Namespace) -> None:
    tune_cold(subject)
    check = partial(autotune.recheck, table=f"{subject.file}.json", isolate=False)
    runs = [check(subject.edited("")) for _ in range(options.runs)]
    rows = [row for run in runs for row in run]
    passed = sum(all(row.passes for row in run) for run in runs)
    kept = [m.now.speedup / m.stored for row in rows for m in row.margins if m.stored] or [0]
    say(
        subject,
        f"recheck passes the unchanged table {passed} times of {len(runs)}; "
        f"its {len(kept)} margins were {min(kept):.3f} to {max(kept):.3f} of those stored",
    )
    for reason, count in Counter(f"{r.label}: {r.reasons}" for r in rows if not r.passes).items():
        print(f"          {count} times, {reason}", flush=True)
    # Any edit misses, so only `slower` shows that the loss was found.
    slowed = subject.delayed(round(steps_for_loss(subject) * REGRESSION / LOSS))
    for row in check(slowed):
        say(
            subject, f"recheck of a planted regression, {row.label}: {row.status}; {row.reasons[0]}"
        )


def trials(subject: Subject, options: argparse.Namespace, has_loss: bool) -> None:
    """Each trial makes its inputs, compares the outputs and takes its samples afresh."""
    tune_cold(subject)
    new = subject.delayed(steps_for_loss(subject)) if has_loss else subject.edited("")
    found = subject.diff(new, options.trials)
    losses = [1 / each.speedup - 1 for each in found if each.speedup] or [0]
    say(
        subject,
        f"diff with {'a planted loss' if has_loss else 'itself'}: "
        f"{dict(Counter(each.verdict for each in found))}; the loss is "
        f"{statistics.median(losses):.1%} ({min(losses):.1%} to {max(losses):.1%}) "
        f"of {found[0].old.us:.1f} us",
    )


PARTS: dict[str, Callable[[Subject, argparse.Namespace], None]] = {
    "edit": edit,
    "wrong": wrong,
    "explain": explain,
    "recheck": recheck,
    "ties": partial(trials, has_loss=False),
    "loss": partial(trials, has_loss=True),
}


@contextlib.contextmanager
def failure_shown(subject: Subject, what: str) -> Iterator[None]:
    """Progress is shown only if something fails, and the other parts go on."""
    with contextlib.redirect_stderr(progress := io.StringIO()):
        try:
            yield
        except Exception:
            say(subject, f"{what} FAILED\n{progress.getvalue()[-400:]}{traceback.format_exc(-6)}")


def commit_subjects() -> None:
    for subject in SUBJECTS.values():
        subject.edited("")
        subject.edited("old_")
    if not shutil.which("git"):
        print("There is no git, so the old side is a copy of the file.")
        return
    git = "git", "-c", "user.name=bench", "-c", "user.email=bench@example.org"
    for arguments in ("init -q", "add .", "commit -q --no-gpg-sign -m kernels"):
        subprocess.run([*git, *arguments.split()], check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--kernel", choices=SUBJECTS)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--runs", type=int, default=20)
    options = parser.parse_args()
    if strays := set(options.parts) - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}, not {', '.join(strays)}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {
            "AUTOTUNE_CACHE_DIR": f"{folder}/store",
            "TRITON_CACHE_DIR": f"{folder}/triton",
        }
        sys.dont_write_bytecode = True  # Python may not notice two edits within a second.
        start_helpers(isolate=False)
        os.chdir(folder)
        commit_subjects()
        print(autotune.current_target().name, flush=True)
        for part in options.parts or PARTS:
            for name in [options.kernel] if options.kernel else SUBJECTS:
                with failure_shown(SUBJECTS[name], part):
                    PARTS[part](SUBJECTS[name], options)


if __name__ == "__main__":
    main()
