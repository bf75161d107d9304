"""A small gzipped file that holds far too much is refused unread. A real log may be any size."""

import gzip
from pathlib import Path

import pytest

from autotune import files

MIB = 2**20
MISS = b"Using default MoE config. Not found at /a/E=8,N=1792,device_name=X.json\n"
CALL = b"hipblaslt-bench -m 64 -n 64 -k 64 -r bf16_r\n"


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", MIB)


@pytest.mark.parametrize("beginning", [b'{"model_type": "llama", "note": "', b"M,N,K\n1,2,3\n"])
@pytest.mark.parametrize("command", [["model", "--list"], ["problems"], ["tune", "gemm"]])
def test_a_file_that_is_no_log_is_not_read_to_its_end(cli, command, beginning):
    filler = gzip.compress(b"x" * MIB)
    Path("huge.gz").write_bytes(gzip.compress(beginning) + filler * 16 + b"a damaged end")
    said = cli(*command, "huge.gz", status=2).err
    assert "limit of 8 MiB" in said or "no model's config.json" in said


@pytest.mark.parametrize(("command", "entry"), [(["model", "--list"], MISS), (["problems"], CALL)])
@pytest.mark.parametrize("is_gzipped", [False, True])
def test_a_long_log_is_read_to_its_end(cli, command, entry, is_gzipped):
    other, noise = entry.replace(b"1792", b"896").replace(b"-m 64", b"-m 32"), b"step\n" * 2 * MIB
    content = gzip.compress(entry + noise + other) if is_gzipped else noise + entry + other
    Path("log").write_bytes(content)
    assert len(cli.json(*command, "log")) == 2
