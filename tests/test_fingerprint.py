import runpy

import pytest

from autotune.fingerprint import fingerprint

SOURCE = """
import triton
import triton.language as tl

SCALE = tl.constexpr(2)
UNUSED = 1

@triton.jit
def helper(x):
    return x * SCALE

@triton.heuristics({"EVEN": lambda args: args["n"] % 2 == 0})
@triton.jit
def kernel(x, n, EVEN: tl.constexpr):
    tl.store(x, helper(tl.load(x)))

def launcher(x, config):
    kernel[1,](x, 1)
"""


@pytest.mark.parametrize("name", ["kernel", "launcher"])
@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("import triton\n", "\n\n# Moved down.\nimport triton\n", False),
        ("    tl.store(", "    '''Documented.'''\n    # Commented.\n    tl.store(", False),
        ("UNUSED = 1", "UNUSED = 2", False),
        ("tl.store(x,", "tl.store(x + 1,", True),
        ("x * SCALE", "x + SCALE", True),
        ("constexpr(2)", "constexpr(3)", True),
        ("% 2", "% 4", True),
    ],
)
def test_only_edits_to_the_code_and_what_it_calls_count(tmp_path, name, old, new, changes):
    prints = set()
    for file, text in (("before.py", SOURCE), ("after.py", SOURCE.replace(old, new))):
        (tmp_path / file).write_text(text)
        prints.add(fingerprint(runpy.run_path(str(tmp_path / file))[name]))
    assert len(prints) == 1 + changes
