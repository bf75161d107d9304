"""Finding the tensors that a kernel is given only by their addresses, as a grouped GEMM is."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch

from autotune.checking.arguments import is_plain_tensor, tensor_of, walk
from autotune.checking.tensors import Span


class LiveTensors:
    """The program's tensors, as the garbage collector knows them when they are first needed."""

    @cached_property
    def _spans(self) -> list[tuple[Span, torch.Tensor]]:
        spans = []
        for tensor in filter(is_plain_tensor, gc.get_objects()):
            with suppress(RuntimeError):  # A sparse or a traced tensor has no address.
                spans += [] if tensor.is_meta else [(Span.of(tensor), tensor)]
        return sorted(spans, key=lambda pair: pair[0].start - pair[0].end)  # The largest first.

    def addressed_by(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Each is named after the first integer that points into it, such as `table[2]`."""
        found: dict[str, torch.Tensor] = {}
        tables = [table for name in arguments for table in _tables(name, arguments[name])]
        for path, addresses in tables:
            for span, tensor in self._spans:
                inside = (span.start <= addresses) & (addresses < span.end)
                if inside.any() and (name := f"{path}[{inside.argmax()}]") not in found:
                    is_new = all(tensor is not other for other in found.values())
                    found[name] = tensor
                    tables += _tables(name, tensor) if is_new else ()  # It may hold addresses too.
        return found


def _tables(name: str, argument: Any) -> Iterator[tuple[str, np.ndarray]]:
    for path, value in walk(argument, name):
        if (tensor := tensor_of(value)) is not None and tensor.dtype in (torch.int64, torch.uint64):
            yield path, tensor.cpu().numpy().ravel()
        elif type(value) is int:
            yield path, np.array([value])
