from pathlib import Path

import pytest

from tests.stand_ins.backends import priced_mi355
from tests.stand_ins.server import Vllm

GIVEN = Path(__file__).with_name("format_1") / "8116260/cpu"


@pytest.fixture
def tune_model(cli, tmp_path, monkeypatch):
    """Runs `model` as 8116260 did, on the stand-in server, and returns the JSON."""
    Vllm(tmp_path / "vllm", monkeypatch)
    options = "--only=N=128,K=128", "--batch=16", "--space", GIVEN / "space.yaml", "--no-isolate"

    def run():
        with priced_mi355(lambda launched, is_warm: 10 / launched["GROUP_SIZE_M"]).selected():
            return cli.json("model", GIVEN / "config.json", *options, "-o", "configs")

    return run
