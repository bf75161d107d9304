"""What the benchmarks share: running something with nothing compiled and nothing stored."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).parents[2]


def run_fresh(*arguments: str, checkout: Path = CHECKOUT) -> tuple[Any, float]:
    """Run Python with empty caches, and return the JSON that it prints and its wall time."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"AUTOTUNE_CACHE_DIR": f"{folder}/store", "TRITON_CACHE_DIR": f"{folder}/triton"}
        path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
        began = time.perf_counter()
        output = subprocess.check_output(
            [sys.executable, *arguments],
            env=os.environ | caches | {"PYTHONPATH": path},
            cwd=checkout,
        )
        return json.loads(output), time.perf_counter() - began
