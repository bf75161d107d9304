import pytest

from tests.stand_ins import StandIn


@pytest.fixture
def tensile(tmp_path, monkeypatch):
    return StandIn("tensile", tmp_path / "bin" / "Tensile", monkeypatch)
