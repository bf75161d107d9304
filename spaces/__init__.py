"""The bundled kernels' spaces, shape lists and a recorded landscape."""

from pathlib import Path

FOLDER = Path(__file__).parent
