"""Judges whether two recorded runs left the same behind, and whether a recording is complete.

Only the old version sets the tolerance, so an edit cannot buy time with a coarser type.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from autotune.checking.closeness import describe_mismatches, mismatches, tolerance_for
from autotune.checking.tensors import bits, comparable, copy_of
from autotune.jobs.recording import Buffer, Recording, moved


@dataclass
class Judge:
    old: Recording
    instructions: list[str | None]
    """The matrix instructions whose rounding is allowed."""

    def faults(self, new: Recording) -> dict[str, str | None]:
        """Map each tensor that could be compared to what is wrong with it, or to None."""
        found: dict[str, str | None] = {}
        for own, candidates in self._counterparts(new):
            faults = [self._fault(other.values, own.values, own.tolerance) for other in candidates]
            fault = next(iter(faults), "is never written") if all(faults) else None
            # Agreeing on zeros or NaN proves nothing.
            if fault or (own.is_changed and comparable(own.values).nan_to_num(0, 0, 0).any()):
                found[own.name] = found.get(own.name) or fault
        return found

    def misses_work(self, earlier: Recording, run: Recording) -> bool:
        """Whether a run's results owe something to work that was not recorded."""

        def replayed() -> list[torch.Tensor]:
            run.restore()
            return [*map(copy_of, moved([result.tensor for result in run.results], run.replay()))]

        for result, first, second in zip(run.results, replayed(), replayed(), strict=True):
            is_repeatable = not self._fault(first, second, result.tolerance)
            if is_repeatable and self._fault(first, result.values, result.tolerance):
                return True
        # Work must start from the old version's random inputs, and from nothing else that varies.
        known = _given(earlier, False) | _given(self.old, True)
        given = _given(run, False) | _given(run, True)
        return not all(known[key].equal(given[key]) for key in known.keys() & given.keys())

    def _counterparts(self, new: Recording) -> Iterator[tuple[Buffer, list[Buffer]]]:
        """Pair inputs by origin, and results by name. After a renaming, any of that size may do."""
        ours, theirs = ({b.origin: b for b in r.touched if b.is_random} for r in (self.old, new))
        yield from ((ours[at], [theirs[at]]) for at in ours if at and at in theirs)
        is_named_alike = {r.name for r in new.results} == {r.name for r in self.old.results}
        for own in self.old.results:
            namesakes = [other for other in new.results if other.name == own.name]
            if is_named_alike or (namesakes and own in self.old.returned):
                yield own, namesakes
            elif own in self.old.returned or not self.old.returned:
                yield own, [r for r in new.results if r.tensor.numel() == own.tensor.numel()]

    def _fault(self, found: torch.Tensor, old: torch.Tensor, tolerance: float | None) -> str | None:
        if (found.dtype, found.numel()) != (old.dtype, old.numel()):
            return f"is {found.dtype} {[*found.shape]}, and was {old.dtype} {[*old.shape]}"
        if tolerance is None:
            operands = {buffer.tensor.dtype for buffer in self.old.touched}
            tolerance = tolerance_for(old.dtype, operands, self.instructions)
        found = found.to(old.device).reshape(old.shape)
        if not (wrong := mismatches(found, old, tolerance)).any():
            return None
        if (comparable(found).isnan() | ~wrong).all():
            return f"is NaN or unwritten in {int(wrong.count_nonzero()):,} elements"
        return f"differs from the old one in {describe_mismatches(found, old, wrong)}"


def _given(run: Recording, is_random: bool) -> dict[object, torch.Tensor]:
    """Return the floats that work began with. Scratch space that outlives a run is left out."""
    read = (b for b in run.touched if b.is_read and b.tensor.is_floating_point() and b.tensor.ndim)
    given = (b for b in read if b.is_random == is_random and (b.origin or not b.is_changed))
    return {b.origin or b.layout: bits(b.within(b.before)) for b in given}
