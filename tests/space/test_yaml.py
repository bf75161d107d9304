import gzip

import pytest
import triton.language as tl
from triton.experimental.gluon import language as gl

from autotune import Space
from autotune.errors import InputError
from autotune.space.rules import Rule
from autotune.targets import target_named

TEXT = """\
# Größen
axes:
  BLOCK: [16, 32, 64]
  cache: ["", .cg]
constraints:
  - BLOCK <= next_pow2(M) and arch in ('gfx942', 'gfx950')
start: {BLOCK: 32}
"""


def bound(path, M=20):
    return Space.load(path).bind(target_named("gfx942"), {"M": M})


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n  ", "\n\t").encode(),
        TEXT.replace("\n  ", "\n\xa0\xa0").encode(),
        gzip.compress(TEXT.encode(), mtime=0),
    ],
    ids=range(8),
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "space.yaml").write_bytes(saved)
    domain = bound(tmp_path / "space.yaml")
    assert domain.start == {"BLOCK": 32, "cache": ""}
    assert {(p["BLOCK"], p["cache"]) for p in domain.allowed(domain.points())} == {
        (block, cache) for block in (16, 32) for cache in ("", ".cg")
    }


def test_dtypes_and_layouts_are_written_and_read_back(tmp_path):
    blocked = gl.BlockedLayout([1, 8], [8, 8], [4, 1], [1, 0])
    mfma = gl.amd.AMDMFMALayout(3, [16, 16, 16], True, [2, 2])
    axes = {"T": (tl.float16, tl.float8e4nv), "L": (blocked, gl.SliceLayout(0, blocked), mfma)}
    space = Space(axes, constraints={"why": "M > 1"})
    domain = space.bind(target_named("gfx942"), {"M": 2})
    (tmp_path / "space.yaml").write_text(
        space.narrowed_text(target_named("gfx942"), [(domain, {})])
    )
    domain = bound(tmp_path / "space.yaml", M=1)
    assert domain.axes == axes
    assert domain.rule_shares().removed["why"] == 1


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("[016, 032, 089, 0]", (16, 32, 89, 0)),
        ("[016,032,064]", (16, 32, 64)),
        ("[64,128,256]", (64, 128, 256)),
        ("[1e-5, 2.5E3, -.5]", (1e-5, 2500.0, -0.5)),
        ("[0x10, 1_024]", (16, 1024)),
        ("[2:4, '1e-5', '089', '1,024']", ("2:4", "1e-5", "089", "1,024")),
    ],
)
def test_numbers_mean_what_a_person_means_and_are_written_back(tmp_path, typed, values):
    (tmp_path / "space.yaml").write_text(f"axes:\n  A: {typed}\n")
    space, kept = Space.load(tmp_path / "space.yaml"), [(bound(tmp_path / "space.yaml"), {})]
    (tmp_path / "again.yaml").write_text(space.narrowed_text(target_named("gfx942"), kept))
    for name in ("space.yaml", "again.yaml"):
        assert bound(tmp_path / name).axes == {"A": values}


BOMB = "a: &a [1,1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{b}: &{b} [{','.join([f'*{a}'] * 10)}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a mapping"),
        ("axis: {A: [1]}", "did you mean 'axes'"),
        ("axes:\n  A: [1]\n  A: [2]", "line 3: A is given twice"),
        ("axes:\n  A: [1, 2", "line 2"),
        ("axes:\n  A: 1, 2", "in brackets"),
        ("axes: {A: [{dtype: flaot16}]}", "did you mean 'float16'"),
        ("axes: {A: [{layout: BlockedLayout, size: 1}]}", "cannot build BlockedLayout"),
        ("axes: {A: !!python/object/apply:os.getpid []}", "constructor"),
        ("axes: {A: [1]}\nregimes: [1]", "mapping of names"),
        ("axes: &a {A: [*a]}", "nested"),
        ("axes: " + "[" * 5000, "nested"),
        ("axes:\n  A: [1,024]", "line 2: a comma cuts off 024"),
        ("axes:\n  A: [4096, 16,384]", "line 2: a comma cuts off 384"),
        ("axes: {A: [1]}\nstart: {A: 16,384}", "line 2: a comma cuts off 384"),
        ("axes:\n  A:\n  - 1,024", "line 3: 1,024 is ambiguous"),
        ("axes:\n  A: [1 024]", "line 2: 1 024 is ambiguous"),
        (BOMB, "more than 100,000 values"),
    ],
    ids=range(17),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "space.yaml").write_text(text)
    with pytest.raises(InputError, match=f"space.yaml.*{message}"):
        Space.load(tmp_path / "space.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "open('f')",
        "M.__class__",
        "M.zero_()",
        "[x for x in (1, 2)]",
        "(lambda: 1)()",
        "(M := 1)",
        "f'{M}'",
        "M = 1",
        "min(*M)",
    ],
)
def test_an_expression_cannot_run_code(text):
    with pytest.raises(InputError):
        Rule(text)


@pytest.mark.parametrize("text", ["9 ** 9 ** 9", "1 << 10 ** 12", "[1] * 10 ** 12", "1 / 0"])
def test_an_expression_cannot_exhaust_the_machine(text):
    with pytest.raises(InputError, match="failed"):
        Rule(text).holds({})
