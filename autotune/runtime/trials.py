"""Trial launches of one call: they run its hooks, check its outputs and leave no trace."""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from autotune.errors import InputError, unknown, warn
from autotune.runtime.buffers import Buffers, Output
from autotune.runtime.builder import Build
from autotune.runtime.closeness import mismatches, tolerance_for
from autotune.runtime.compiler.binary import Failure
from autotune.runtime.gate import Judge, ReferenceJudge, VoteJudge
from autotune.runtime.offer import Offer
from autotune.runtime.options import RETURNED, Options, call_by_name
from autotune.runtime.sandbox.client import Sandbox
from autotune.runtime.subject import Candidate
from autotune.runtime.tensors import tensors_in
from autotune.runtime.timer import Timed
from autotune.runtime.trace import fresh_memory_poisoned
from autotune.space.values import Point
from autotune.targets import INTERPRETER


class Trials:
    def __init__(self, offer: Offer, options: Options) -> None:
        self._offer = offer
        self._options = options
        self._buffers = Buffers(offer.call.tensors)
        self._judges: dict[str, Judge] = {}
        self._last: Candidate | None = None
        self._sandbox: Sandbox | None = None

    def prepare(self) -> None:
        """Run the reference on the untouched arguments."""
        options, call = self._options, self._offer.call
        if options.isolate and self._offer.target is not INTERPRETER:
            self._sandbox = Sandbox()
        for tensor in call.tensors.values():
            _load_checking_kernels(tensor.dtype, tensor.device)
        self._buffers.save(options.protected)
        for name in options.reset_to_zero:
            if name in call.tensors and call.tensors[name].any():
                warn(
                    f"{self._offer.subject.name}: {name} is in reset_to_zero but arrives non-zero; "
                    "it is restored between trials and never zeroed, so zero it before each call"
                )
        if options.reference is not None:
            versions = {n: t._version for n, t in call.tensors.items() if not t.is_inference()}
            expected = self._expected(call_by_name(options.reference, call.named))
            for name, version in versions.items():
                if call.tensors[name]._version != version:
                    raise InputError(f"the reference changed {name}; it must work on a clone")
            self._judges = {name: ReferenceJudge(tensor) for name, tensor in expected.items()}
            self._buffers.save(expected)

    def _expected(self, returned: Any) -> dict[str, torch.Tensor]:
        tensors = self._offer.call.tensors
        if not isinstance(returned, Mapping):
            returned = {RETURNED: returned}
        expected = dict(
            pair for name, value in returned.items() for pair in tensors_in(value, name)
        )
        if not expected:
            raise InputError("the reference must return {argument name: expected tensor}")
        for name, tensor in expected.items():
            if name in tensors and tensor.shape != tensors[name].shape:
                shapes = f"{list(tensor.shape)}, and the argument's is {list(tensors[name].shape)}"
                raise InputError(f"the reference's {name} has shape {shapes}")
            if name not in tensors and _argument(name) != RETURNED:
                raise InputError(f"the reference returns an {unknown('tensor', name, tensors)}")
        # A copy, since the reference may return one of the arguments that trials overwrite.
        return {
            name: tensor.to(tensors.get(name, tensor).device, copy=True)
            for name, tensor in expected.items()
        }

    def finish(self) -> None:
        if self._sandbox is not None:
            self._sandbox.close()
        if self._options.pre_hook is not None and self._last is not None:
            self._options.pre_hook(self._hook_arguments(self._last), reset_only=True)
        self._buffers.restore()

    def launch(self, candidate: Candidate) -> Any:
        """One launch between the tuner's hooks."""
        self._last = candidate
        if self._options.pre_hook is not None:
            self._options.pre_hook(self._hook_arguments(candidate))
        error = None
        try:
            return self._offer.launch(candidate)
        except Exception as raised:
            error = raised
            raise
        finally:
            if self._options.post_hook is not None:
                self._options.post_hook(self._hook_arguments(candidate), exception=error)

    def _hook_arguments(self, candidate: Candidate) -> dict[str, Any]:
        call = self._offer.call
        return self._offer.subject.hook_arguments(call.args, call.kwargs, candidate)

    def timed(self, build: Build) -> Timed:
        return Timed(lambda: self.launch(build.candidate), self._buffers.reset)

    def first_launch(self, point: Point, build: Build) -> Failure | None:
        """Launch a build for the first time, and put its outputs before the judges."""
        written = self._buffers.overlapping(build.trace.writes)
        self._buffers.save(written)
        self._buffers.reset()
        run = functools.partial(self.launch, build.candidate)
        if self._sandbox and (failure := self._sandbox.vet(run, self._buffers.untouched())):
            return failure
        if self._options.check is False:
            self._buffers.reset()
            run()
        else:
            self._check(point, build, written - self._buffers.overlapping(build.trace.reads))
        return None

    def _check(self, point: Point, build: Build, write_only: set[str]) -> None:
        outputs = self._observe(build, write_only)
        if missing := self._judges.keys() - outputs.keys():
            self._refuse_missing(min(missing))
        operands = {tensor.dtype for tensor in self._offer.call.tensors.values()}
        instructions = [binary.matrix_instruction for binary in build.binaries]
        # A judge may run the build again, which would overwrite what the later judges must see.
        if len(outputs) > 1 and self._options.reference is None:
            outputs = {name: output.copy() for name, output in outputs.items()}
        again = functools.cache(functools.partial(self._observe, build, write_only))
        for name, output in outputs.items():
            if judge := self._judge_of(name):
                tolerance = self._options.tolerance
                if tolerance is None:
                    tolerance = tolerance_for(output.values.dtype, operands, instructions)
                judge.submit(point, output, tolerance, functools.partial(_pick, again, name))

    def _observe(self, build: Build, write_only: set[str]) -> dict[str, Output]:
        returned: dict[str, torch.Tensor] = {}

        def run() -> None:
            with fresh_memory_poisoned():
                returned.update(tensors_in(self.launch(build.candidate), RETURNED))

        outputs = self._buffers.observe(run, write_only)
        for name, tensor in returned.items():
            outputs[name] = Output(tensor, torch.ones_like(tensor, dtype=torch.bool))
        return outputs

    def _refuse_missing(self, name: str) -> None:
        if self._options.reference is not None and _argument(name) == RETURNED:
            raise InputError(
                f"the reference gives a result that {self._offer.subject.name} does not return; "
                "for outputs among the arguments, return {argument name: expected tensor}"
            )

    def _judge_of(self, name: str) -> Judge | None:
        chosen = self._options.check
        if self._options.reference is None and (
            chosen is True or _argument(name) in (chosen or ())
        ):
            self._judges.setdefault(name, VoteJudge())
        return self._judges.get(name)

    def fault(self, point: Point) -> str | None:
        faults = ((name, judge.fault(point)) for name, judge in self._judges.items())
        return next((f"{name} {fault}" for name, fault in faults if fault), None)

    def doubts(self, point: Point) -> list[str]:
        doubts = {name: judge.doubt(point) for name, judge in self._judges.items()}
        doubts |= dict.fromkeys(self._buffers.oversized, "the GPU has no room to compare it")
        return [f"{name} is unchecked: {doubt}" for name, doubt in doubts.items() if doubt]


@functools.cache
def _load_checking_kernels(dtype: torch.dtype, device: torch.device) -> None:
    """torch loads each of its kernels on first use. Have that happen while the workers start."""
    with suppress(RuntimeError):  # torch does no arithmetic on some dtypes.
        buffers = Buffers({"": torch.ones(64, 64, dtype=dtype, device=device)})
        buffers.save([""])
        values = buffers.observe(lambda: None, [""])[""].values
        mismatches(values, values, 0.1).any()


def _pick(outputs: Callable[[], dict[str, Output]], name: str) -> Output:
    return outputs()[name]


def _argument(name: str) -> str:
    """The argument that holds the tensor called `name`, such as `xs` for `xs[0]`."""
    return name.partition("[")[0]
