import pytest

from autotune.inputs.reading import read_demands
from autotune.inputs.rows import ReadOptions


@pytest.fixture
def read(tmp_path):
    """The GEMMs of a file with this content."""

    def read(content, name="file", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_demands(tmp_path / name, ReadOptions(**options))

    return read
