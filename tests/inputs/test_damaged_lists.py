"""Random lists in every format, with damage, give the same shapes or an error with its line."""

import json
import random
import re

import pytest

from autotune.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*adds up the rows above")

COLUMNS = ["name", "M", "N", "K", "count"]
NAMES = [
    "qkv",
    "sum",
    "Total",
    "--",
    "layer 2",
    "down proj",
    "",
    "7",
    "Größe",
    "a_rather_long_name",
]
SIZES = [1, 16, 96, 512, 1024, 4096, 14336, 128256]
COMMENTS = [
    "# hipblaslt-bench -m 64 -n 64 -k 64 -r bf16_r",
    "# rocblas-bench -f gemm -m 8 -n 8 -k 8",
    '# "traceEvents": [',
    "# K,N,M",
    "# was 1x2x3",
    "# transA,transB,m,n,k,us",
    "# GemmTunableOp_float_NN,nn_1_1_1",
    "",
]


def delimited(delimiter, edge=""):
    return lambda rows: [edge + delimiter.join(map(str, row)) + edge[::-1] for row in rows]


def markdown(rows):
    header, *body = delimited(" | ", "| ")(rows)
    return [header, "|:-:" * len(rows[0]) + "|", *body]


def aligned(pad):
    def lines(rows):
        return ["  ".join(pad(str(cell), 18) for cell in row) for row in rows]

    return lines


def records(line):
    return lambda rows: [line(dict(zip(rows[0], row, strict=True))) for row in rows[1:]]


def typed(shape):
    return "{name} M={M}, N={N}, K={K}, count={count}".format_map(shape)


def block_yaml(shape):
    return "- " + "\n  ".join(f"{name}: {json.dumps(value)}" for name, value in shape.items())


def json_list(rows):
    return ["[", ",\n".join(records(json.dumps)(rows)), "]"]


SEPARATED = {
    **{name: delimited(mark) for name, mark in (("csv", ","), ("semicolons", ";"), ("tsv", "\t"))},
    "markdown": markdown,
}
FORMATS = SEPARATED | {
    "left": aligned(str.ljust),
    "right": aligned(str.rjust),
    "typed": records(typed),
    "yaml": records(block_yaml),
    "flow": records(lambda shape: f"- {json.dumps(shape)}"),
    "jsonl": records(json.dumps),
    "json": json_list,
}


def random_rows(rng):
    """A header and rows, in any order of columns. Each M is its own, so that none are merged."""
    columns = rng.sample(COLUMNS, len(COLUMNS))
    shapes = [
        {"name": rng.choice(NAMES), "M": M, "N": rng.choice(SIZES), "K": rng.choice(SIZES)}
        | {"count": rng.randint(1, 999)}
        for M in rng.sample(SIZES, rng.randint(2, 6))
    ]
    return [columns, *([shape[column] for column in columns] for shape in shapes)]


def saved(rng, lines):
    for _ in range(rng.randrange(4)):
        lines.insert(rng.randint(0, len(lines)), rng.choice(COMMENTS))
    text = "\n".join(lines).replace("\n", rng.choice(["\n", "\r\n"]))
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))


def listed(rows):
    return sorted(tuple(row[rows[0].index(column)] for column in COLUMNS) for row in rows[1:])


def found(demands):
    return sorted((d.name, *d.gemm.torch_sizes.values(), d.count) for d in demands)


@pytest.mark.parametrize("form", FORMATS)
def test_comments_names_and_encodings_change_nothing(read, form):
    rng = random.Random(form)
    for _ in range(40):
        rows = random_rows(rng)
        for row in rows[1:] if form == "typed" else ():  # There, a number could be a count.
            row[rows[0].index("name")] = rng.choice(NAMES[:4])
        content = saved(rng, FORMATS[form](rows))
        assert found(read(content)) == listed(rows), content


@pytest.mark.parametrize("form", SEPARATED)
def test_a_cell_too_few_or_too_many_is_named_unless_nothing_moved(read, form):
    rng, refused = random.Random(form), 0
    for _ in range(60):
        rows = random_rows(rng)
        damaged = [list(row) for row in rows]
        row = rng.choice(damaged[1:])
        if rng.random() < 0.5:
            place = rng.randrange(len(row))
            # Without a last name, or with a number for it, the row is one that may end early.
            if rows[0][-1] == "name" and (place == len(row) - 1 or row[-1] == "7"):
                continue
            del row[place]
        else:
            row.insert(rng.randrange(len(row)), rng.choice(["", 32, "x"]))
        try:
            assert found(read(content := saved(rng, SEPARATED[form](damaged)))) == listed(rows), (
                content
            )
        except InputError as error:
            assert re.search(r"line \d+", str(error))
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("form", FORMATS)
def test_commas_within_a_size_give_that_size_or_name_its_line(read, form):
    rng = random.Random(form)
    for _ in range(20):
        rows = random_rows(rng)
        rows[1][rows[0].index(rng.choice("NK"))] = size = rng.choice([2048, 28672, 1048576])
        for row in rows[1:]:
            row[rows[0].index("name")] = "qkv"
        lines = [line.replace(str(size), f"{size:,}") for line in FORMATS[form](rows)]
        try:
            assert found(read(content := saved(rng, lines))) == listed(rows), content
        except InputError as error:
            assert re.search(r"line \d+", str(error))
