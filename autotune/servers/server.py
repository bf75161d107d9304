"""What autotune needs to know about a model server.

A `Server` names the `TunedFile`s that it would look for to serve a model. That needs no GPU
and no installed server. To tune a file, the `Server`'s `Adapter` for the file's `op` calls the
installed server's own functions, on the random inputs of a layer from `autotune.ops`.
"""

import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from msgspec import Struct

from autotune.errors import AutotuneError, InputError, describe_error
from autotune.inputs.models import Mixture, Model
from autotune.space.size_table import SizeRule, SizeTable
from autotune.space.values import Data

ANY_DEVICE = "<device>"
"""Stands for the GPU in a file's name until the server has been asked."""


class TunedFile(Struct, frozen=True):
    """A file of configs that a server looks for, and the layer that it is for."""

    op: Literal["moe", "block_fp8", "mxfp4", "gemm"]
    file: str
    N: int
    K: int | None
    """For experts this is the hidden size, which a log gives no more than it gives `topk`."""
    E: int | None = None
    topk: int | None = None
    dtype: str | None = None
    block_shape: tuple[int, int] | None = None
    projections: tuple[str, ...] = ()
    mixture: Mixture | None = None
    activations: str = "bfloat16"
    read: Literal["yes", "maybe", "no"] = "yes"
    """Whether a server that is started in this environment reads it."""
    reason: str | None = None


class ServerCall(NamedTuple):
    """The kernel behind one of a server's tuned files, at one batch size."""

    file: TunedFile
    tokens: int
    configs: int | None = None
    """How many configs a search may try, unless the command sets a budget."""

    def __str__(self) -> str:
        return f"M={self.tokens} of {self.file.file}"


Caveat = tuple[Literal["maybe", "no"], str]


class Server(ABC):
    package: ClassVar[str]
    """The server's Python package, which is also its name after `--for`."""
    known_version: ClassVar[str]
    """The server's version that the adapters were written for."""
    version_module: ClassVar[str] = ""
    device_function: ClassVar[str]
    """The server's `.module:function` that returns its own name for the current GPU."""
    rule: ClassVar[SizeRule]
    """How the server picks one of a file's entries for a batch size."""
    adapters: ClassVar[dict[str, type["Adapter"]]]
    """One for each `op` that `files` can yield."""

    @abstractmethod
    def files(self, model: Model, device: str) -> Iterator[TunedFile]:
        """Name the files that the server would look for on a GPU, without importing the server."""

    @abstractmethod
    def caveat(self, file: TunedFile, gpu: str) -> Caveat | None:
        """Say why the server may not read a file on a GPU, given its name or its architecture."""

    def device_name(self) -> str:
        return str(self.find(self.device_function)())

    @property
    def version(self) -> str:
        self.find(":")
        with suppress(InputError):  # A checkout that was never built has none.
            return str(self.find(f"{self.version_module}:__version__"))
        return "of unknown version"

    def find(self, name: str) -> Any:
        """Import `.module:member` from the server. With no member, this returns the module."""
        if find_spec(self.package) is None:
            raise InputError(f"{self.package} is not installed for this Python; --list needs none")
        expected = f"expected {self.package}{name}, as in {self.package} {self.known_version}"
        try:
            with redirect_stdout(sys.stderr):  # vLLM logs to whatever stdout is at its import.
                return pkgutil.resolve_name(self.package + name)
        except Exception as error:
            raise InputError(f"{expected}: {describe_error(error)}") from None

    @contextmanager
    def failures_named(self) -> Iterator[None]:
        """Report in one line a server that has changed in a way that `find` cannot see."""
        try:
            yield
        except AutotuneError:
            raise
        except Exception as error:
            expected = f"expected {self.package} {self.known_version}"
            raise InputError(
                f"{expected}, and {self.version} fails: {describe_error(error)}"
            ) from None


@dataclass
class Adapter(ABC):
    """An installed server's kernel for one file."""

    server: Server
    file: TunedFile
    layer: Any
    """An `ops.moe.MoeLayer` if the file's `op` is "moe", or else an `ops.gemms.LinearLayer`."""

    space: ClassVar[str]
    """The file in `spaces/` that is searched by default."""
    accepts_triton_version: ClassVar[bool] = False
    """Whether the server accepts a file that says which Triton it was tuned with."""

    @abstractmethod
    def __post_init__(self) -> None:
        """Find the server's functions that `run` calls."""

    @abstractmethod
    def run(self, inputs: Any, entry: Data) -> object:
        """Compute the layer on some of its `inputs`, as the server would with this entry."""

    @abstractmethod
    def table_today(self) -> SizeTable:
        """Return the file that the server reads now, which is empty if there is none."""

    @abstractmethod
    def entry_today(self, tokens: int) -> Data:
        """Return the entry that the server runs now, from its file or else its default."""

    @abstractmethod
    def destination(self) -> str | Path:
        """Say how the server is made to read our file.

        A `str` is the name of an environment variable, to be set to the output folder. A `Path` is
        where the file must be copied to.
        """

    def path(self) -> str:
        """Return the file's path within the output folder."""
        return self.file.file

    def companions(self) -> dict[str, SizeTable]:
        """Return, by path, the files that the server would stop finding unless they join ours."""
        return {}

    def fixed_knobs(self) -> Data:
        """Return what every entry must hold and no search varies."""
        return {}
