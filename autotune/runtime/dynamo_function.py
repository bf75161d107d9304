"""A tuned Python function as one operator. A dry run shows what it writes and returns."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

from autotune.backends.current import current_backend
from autotune.backends.triton_api import Launch
from autotune.checking.access import access
from autotune.checking.arguments import tensors_in
from autotune.checking.tensors import allocation_of
from autotune.errors import one_line
from autotune.runtime.dynamo_operator import add_operator, arguments_from
from autotune.runtime.traceable import BY_SERIAL, Traceable
from autotune.space.values import Point
from autotune.tuning.bound_call import BoundCall, bind
from autotune.tuning.dry_run import start_configs_used
from autotune.tuning.rehearsal import Rehearsal, rehearse
from autotune.tuning.without_memory import OnMeta

_CONFIGS_COMPARED = 24


@torch.compiler.allow_in_graph
def add_function_to_graph(serial: str, values: list[Any], keywords: list[str]) -> Any:
    """Dynamo takes NotImplementedError as a graph break, and then passes real tensors."""
    tuned = BY_SERIAL[serial]
    if not any(map(is_fake, tree_leaves(values))):
        args, kwargs = arguments_from(values, keywords, {})
        return torch.compiler.disable(tuned.dispatch)(None, *args, **kwargs)
    try:
        return _add(tuned, values, keywords)
    except Exception as error:
        cause = f"{tuned.tunable.name} cannot be one operator: {one_line(error)}"
        raise NotImplementedError(cause) from None


def _add(tuned: Traceable, values: list[Any], keywords: list[str]) -> Any:
    with _disable_current_modes():
        twins = tree_map(_without_data, values)
        uses, returned = _dry_run(tuned, *arguments_from(twins, keywords, {}))
    pairs = zip(tree_leaves(twins), tree_leaves(values), strict=True)
    given = {twin: value for twin, value in pairs if isinstance(twin, torch.Tensor)}
    leaves, structure = tree_flatten(returned)
    new = [index for index, leaf in enumerate(leaves) if leaf is not None and leaf not in given]
    _require_plain_results([leaves[index] for index in new], [*given])

    def is_written(twin: Any) -> bool:
        """A tensor that this config leaves alone may be another's workspace."""
        return bool(_allocations(twin) - (uses.read - uses.written))

    written, start = [*map(is_written, twins)], len(tuned.starts) - 1
    made = iter(add_operator(tuned, values, keywords, written, results=new, start=start))
    return structure.unflatten(
        [next(made) if index in new else given.get(leaf) for index, leaf in enumerate(leaves)]
    )


def _without_data(value: Any) -> Any:
    """A meta tensor or a number, with the sizes of the call that is being traced."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value.node.hint
    if not isinstance(value, torch.Tensor):
        return value
    shape, stride = ([*map(_without_data, sizes)] for sizes in (value.shape, value.stride()))
    twin = torch.empty_strided(shape, stride, dtype=value.dtype, device="meta")
    return twin.requires_grad_(value.requires_grad)


def _dry_run(
    tuned: Traceable, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple["_Uses", Any]:
    """Of the start config. Its neighbours must return the same shapes."""
    bound = bind(tuned.tunable, tuned.tunable.call(args, kwargs), current_backend())
    domain, uses = bound.domain, _Uses()

    def run(point: Point) -> Any:
        launch = partial(bound.launch, bound.candidate(point))
        with start_configs_used(bound.backend), _AsDevice(bound.backend.device):
            rehearsal, returned = rehearse(partial(_OnMeta, bound, uses), launch)
        uses.keeps_tensors |= rehearsal.keeps_tensors
        return returned

    tuned.starts.append(tuned.tunable.launcher(bound.candidate(domain.start), bound.call))
    if (returned := run(domain.start)) is not None:
        for point in islice(domain.allowed(domain.around(domain.start)), _CONFIGS_COMPARED):
            other = returned
            with suppress(Exception):  # A config that cannot run never wins.
                other = run(point)
            if _layouts(other) != _layouts(returned):
                raise ValueError("the shapes of its results depend on its config")
    if uses.keeps_tensors:
        raise ValueError("it keeps a tensor from one call to the next")
    return uses, returned


def _layouts(returned: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda t: (t.shape, t.stride(), t.dtype), returned)


class _AsDevice(OnMeta):
    """Host code often asserts that its tensors are on a GPU."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._is_cuda = device == "cuda"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.is_cuda and args[0].is_meta:
            return self._is_cuda
        return super().__torch_function__(func, types, args, kwargs)


def _require_plain_results(results: list[Any], given: list[torch.Tensor]) -> None:
    if not all(isinstance(each, torch.Tensor) for each in results):
        raise ValueError("it returns something other than tensors")
    if len(_allocations(results) - _allocations(given)) < len(results):
        raise ValueError("it returns a view of an argument or of another result")
    if any(each.grad_fn for each in (*results, *given)):
        raise ValueError("autograd follows its torch operations")


@dataclass
class _Uses:
    """The caller's allocations that some runs read and write."""

    read: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    keeps_tensors: bool = False


class _OnMeta(Rehearsal):
    def __init__(self, bound: BoundCall, uses: _Uses) -> None:
        super().__init__(bound, fill=None)
        self.is_real, self._uses = False, uses

    def on_launch(self, launch: Launch) -> None:
        super().on_launch(launch)
        if (found := access(launch.kernel, launch.arguments)) is None:
            raise ValueError("it launches a kernel that may write anywhere")
        self._note_use(*([launch.arguments[name] for name in names] for names in found))

    def on_operation(self, operator: Any, given: dict[str, Any], run: Callable[..., Any]) -> Any:
        if not self.touches_no_data(operator) and operator is not torch.ops.aten.lift_fresh.default:
            self._note_use(given, self.outputs(operator, given))
        return super().on_operation(operator, given, run)

    def _note_use(self, read: Any, written: Any) -> None:
        if not all(tensor.is_meta for tensor in self.callers([read, written])):
            raise ValueError("it uses a tensor that is not among its arguments")
        self._uses.read |= _allocations(self.callers(read))
        self._uses.written |= _allocations(self.callers(written))


def _allocations(value: Any) -> set[int]:
    return {*map(allocation_of, tensors_in(value).values())}
