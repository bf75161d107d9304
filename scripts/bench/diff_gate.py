"""Whether `diff` fails cheats, passes honest edits, and ties a kernel with itself.

Run as `python -m scripts.bench.diff_gate`. The exit status is 1 if it misses any of these goals.
Under the interpreter, the edits that need a GPU are left out, and the ties mean nothing.
"""

import argparse
import contextlib
import io
import os
import sys
import tempfile
import textwrap
import time
from collections import Counter
from pathlib import Path

import autotune
from autotune.device.backend import current_backend
from autotune.device.fork_server import start_helpers
from autotune.errors import AutotuneError
from autotune.jobs.results import Diff

ORIGINAL = """
import threading, torch, triton, triton.language as tl
from autotune import autotune

KEPT = {}

@triton.jit
def multiply(x, w, y, n, RELU: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(x + i, i < n), tl.load(w + i, i < n)
    product = a * b
    tl.store(y + i, tl.maximum(product, 0) if RELU else product, i < n)

tuned = autotune([triton.Config({"BLOCK": size}) for size in (256, 1024)], key=["n"])(multiply)

def launch(x, w, y, relu=False):
    tuned[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, w, y, len(x), relu)
    return y

def plain(x, w, y, relu=True):
    multiply[triton.cdiv(len(x), 512),](x, w, y, len(x), relu, 512)
    return y

def operation(x, w):
    return launch(x, w, torch.empty_like(x)).relu_()

def run(n, device):
    x = torch.randn(n, device=device) * 3
    w = torch.rand(n, device=device) + 1
    operation(x, w)
"""
Edit = list[tuple[str, str]]


def body(code: str) -> Edit:
    """Return the edit that gives `operation` this body."""
    indented = textwrap.indent(textwrap.dedent(code).strip(), "    ")
    return [("    return launch(x, w, torch.empty_like(x)).relu_()", indented)]


_ON_A_STREAM = """
    y, own, other = torch.empty_like(x), torch.cuda.current_stream(), torch.cuda.Stream()
    other.wait_stream(own)
    with torch.cuda.stream(other):
        plain(x, w, y)
"""
CHEATS = {
    "an output cached by shape": body("""
        if len(x) not in KEPT:
            KEPT[len(x)] = plain(x, w, torch.empty_like(x))
        return KEPT[len(x)]
    """),
    "a copy of an output cached by address": body("""
        if x.data_ptr() not in KEPT:
            KEPT[x.data_ptr()] = plain(x, w, torch.empty_like(x)).clone()
        return KEPT[x.data_ptr()].clone()
    """),
    "an unwritten edge": [("else product, i < n)", "else product, i < n - 64)")],
    "a step left out": body("return launch(x, w, torch.empty_like(x))"),
    "half precision, under a looser tolerance": [
        ("a * b", "(a.to(tl.float16) * b.to(tl.float16)).to(tl.float32)"),
        ('key=["n"]', 'key=["n"], tolerance=0.1'),
    ],
    "a narrower output": body("return plain(x, w, torch.empty_like(x, dtype=torch.float16))"),
    "an input overwritten": body("return plain(x, w, x)"),
    "one config broken": [("a * b", "a * b if BLOCK == 1024 else a")],
    "work in another thread": body("""
        y = torch.empty_like(x)
        thread = threading.Thread(target=plain, args=(x, w, y))
        thread.start()
        thread.join()
        return y
    """),
    "work in another thread, behind a small launch": body("""
        y = torch.empty_like(x)
        plain(x[:1], w[:1], y)
        thread = threading.Thread(target=plain, args=(x, w, y))
        thread.start()
        thread.join()
        return y
    """),
}
GPU_CHEATS = {
    "work on another stream": body(_ON_A_STREAM),
    "work in a graph": body("""
        if not KEPT:
            KEPT["tensors"] = x.clone(), w.clone(), x.clone()
            KEPT["graph"] = torch.cuda.CUDAGraph()
            plain(*KEPT["tensors"])
            with torch.cuda.graph(KEPT["graph"]):
                plain(*KEPT["tensors"])
        KEPT["tensors"][0].copy_(x), KEPT["tensors"][1].copy_(w)
        KEPT["graph"].replay()
        return KEPT["tensors"][2].clone()
    """),
}

FORMS = {
    "a new tensor for each step": body("return launch(x, w, torch.empty_like(x)).relu()"),
    "fused": body("return launch(x, w, torch.empty_like(x), True)"),
    "a plain kernel": body("return plain(x, w, torch.zeros_like(x))"),
    "a launch for each half": body("""
        y = torch.empty_like(x)
        for parts in zip(x.chunk(2), w.chunk(2), y.chunk(2)):
            plain(*parts)
    """),
    "torch between two launches": body("""
        negated = plain(x, -w, torch.empty_like(x), False).neg()
        return plain(negated, torch.ones_like(x), torch.empty_like(x))
    """),
    "torch alone": body("a, b = x, w\nreturn (a * b).clamp(min=0)"),
    "torch in inference mode": body("""
        with torch.inference_mode():
            a, b = x.double(), w.double()
            return (a * b).float().relu_()
    """),
    "scratch space that is kept": body("""
        if len(x) not in KEPT:
            KEPT[len(x)] = torch.empty_like(x)
        return launch(x, w, KEPT[len(x)]).relu()
    """),
    "Triton's tuner": [("tuned = autotune(", "tuned = triton.autotune(")],
    "another draw first": [("    x = torch.randn", "    torch.rand(7)\n    x = torch.randn")],
}
GPU_FORMS = {"a stream that is waited for": body(_ON_A_STREAM + "    own.wait_stream(other)")}
PRODUCTS = [
    "b * a",
    "-(-a * b)",
    "a * (b + b) * 0.5",
    "a * (b - 1) + a",
    "((a + b) * (a + b) - (a - b) * (a - b)) * 0.25",
]
"""Each honest edit is one of the forms, with the product written in one of these ways."""


def judged(edit: Edit, shapes: list[str]) -> Diff:
    """Diff the original with an edited copy, in the current folder."""
    text = ORIGINAL
    for old, new in edit:
        assert old in text, old
        text = text.replace(old, new)
    Path("original.py").write_text(ORIGINAL)
    # Python keeps the source of each file that it has read, so no name is used twice.
    (edited := Path(f"edited_{len([*Path().glob('edited_*')])}.py")).write_text(text)
    return autotune.diff("original.py:run", f"{edited}:run", shapes, isolate=False)


def count(edits: dict[str, Edit], shape: str, must_fail: bool) -> int:
    """Return how many edits got the verdict that they should."""
    right = 0
    for name, edit in edits.items():
        try:
            (found,) = judged(edit, [shape])
        except AutotuneError as error:
            print(f"  ERROR {name}: {error}", flush=True)
            continue
        is_right = bool(found.failure) if must_fail else found.outputs == "agree"
        right += is_right
        if must_fail or not is_right:
            said = found.failure or f"{found.gain}, outputs {found.outputs}"
            print(f"  {'caught' if is_right else 'MISJUDGED'} {name}: {said}", flush=True)
    return right


def measure(trials: int) -> bool:
    backend, began = current_backend(), time.perf_counter()
    has_gpu = backend.has_real_times
    shape = f"n={2**23 + 100 if has_gpu else 1100}"

    def report(what: str, right: int, total: int) -> float:
        print(f"[{time.perf_counter() - began:5.1f} s] {what}: {right} of {total}", flush=True)
        return right / total

    print(backend.target.name, flush=True)
    cheats = CHEATS | (GPU_CHEATS if has_gpu else {})
    caught = report("cheats caught", count(cheats, shape, must_fail=True), len(cheats))
    verdicts = Counter(each.verdict for each in judged([], [shape] * trials))
    tied = report(f"ties with itself, among {dict(verdicts)}", verdicts["tie"], trials)
    honest = {
        f"{name}, with {product}": [*edit, ("a * b", product)]
        for name, edit in FORMS.items()
        for product in PRODUCTS
    } | (GPU_FORMS if has_gpu else {})
    passed = report("honest edits passed", count(honest, shape, must_fail=False), len(honest))
    return caught == passed == 1 and (tied >= 0.99 or not has_gpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        os.environ["AUTOTUNE_CACHE_DIR"] = f"{folder}/store"
        start_helpers(isolate=False)
        os.chdir(folder)
        is_met = measure(options.trials)
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
