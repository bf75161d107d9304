"""Memory that the caller and the worker share, through which tensors cross a chunk at a time."""

import mmap
from multiprocessing.connection import Connection

import torch

CHUNK_BYTES = 16 * 2**20


class Staging:
    """One small buffer, used again and again, which is much quicker than a socket."""

    def __init__(self, file: int, pipe: Connection) -> None:
        self._buffer = torch.frombuffer(mmap.mmap(file, CHUNK_BYTES), dtype=torch.uint8)
        self._pipe = pipe

    def send(self, memory: torch.Tensor) -> None:
        for chunk in memory.split(CHUNK_BYTES):
            self._buffer[: len(chunk)].copy_(chunk)
            self._pipe.send("filled")
            self._pipe.recv()

    def receive(self, memory: torch.Tensor) -> None:
        for chunk in memory.split(CHUNK_BYTES):
            self._pipe.recv()
            chunk.copy_(self._buffer[: len(chunk)])
            self._pipe.send("emptied")
