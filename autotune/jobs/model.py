"""Tuning a server's kernels: asking it what it runs today, then finding each file's entries."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import triton

from autotune.device.gpu import current_backend
from autotune.errors import InputError, warn
from autotune.jobs.run import run_campaign
from autotune.jobs.tune import TritonTask
from autotune.search.descent import Budget
from autotune.search.model import EXPERIENCED
from autotune.servers.adapters import ADAPTERS, ServerKernel
from autotune.servers.files import TunedFile
from autotune.servers.listing import Wanted
from autotune.servers.output import EntryResult, FileResult, OutputFile, Survey
from autotune.servers.selection import Pick, select_entries
from autotune.servers.tables import Entry, Reach, Table
from autotune.store.store import Store
from autotune.targets import INTERPRETER

BUDGETS = {EXPERIENCED: 48, 18: 32, math.inf: 24}
"""The configs that a search may try, until its kernel has had that many searches."""


def tune_model(
    wanted: Wanted,
    folder: Path,
    batches: Sequence[int],
    options: dict[str, Any],
    retune: bool,
    ray: str | None,
    show: Callable[[list[FileResult]], None],
) -> None:
    """Whatever ends the run, the entries found so far are written and shown."""
    survey = SurveyTask(Path(), wanted.server, {}, batches=batches)
    [surveys] = run_campaign(survey, [wanted], ray, lambda found: None)
    outputs = {each.file: OutputFile(each, folder.absolute(), batches) for each in surveys}
    jobs = list(_jobs(outputs.values()))
    if not jobs:
        show([])
        return
    task = EntryTask(Path(), wanted.server, options, retune, outputs=outputs)
    run_campaign(task, jobs, ray, lambda _: show([each.result for each in outputs.values()]))


@dataclass(frozen=True)
class Job:
    file: TunedFile
    key: int
    reach: Reach
    held: Table
    configs: int
    """To try, unless the command sets a budget."""

    def __str__(self) -> str:
        return f"M={self.key} of {self.file.file}"


def _jobs(outputs: Iterable[OutputFile]) -> Iterator[Job]:
    """The first few lie far apart, so that the model has seen something like each later one."""
    searched = Counter[str]()
    for output in outputs:
        keys, file, rule = output.tuned_keys, output.survey.file, output.survey.rule
        first = [keys[len(keys) * sixths // 6] for sixths in (2, 5, 4)]
        for key in dict.fromkeys([*first, *reversed(keys)]):
            configs = next(each for before, each in BUDGETS.items() if searched[file.op] < before)
            yield Job(file, key, rule.reach(key, output.keys), output.held, configs)
            searched[file.op] += 1


@dataclass
class SurveyTask(TritonTask[Wanted, list[Survey]]):
    """It runs where the GPUs are, since a cluster's head may have none, and no server."""

    batches: Sequence[int] = ()

    def prepare(self) -> None:
        _ = ADAPTERS[self.kernel].version
        if current_backend().target is INTERPRETER:
            raise InputError("a server's files need a GPU's times; unset TRITON_INTERPRET")

    def cost(self, item: Wanted) -> float:
        return 0

    def run(self, item: Wanted) -> list[Survey]:
        adapter = ADAPTERS[self.kernel]
        with adapter.failures_named():
            files = item.files_to_tune(device := adapter.device_name())
            return [self._survey(file, device) for file in files]

    def _survey(self, file: TunedFile, device: str) -> Survey:
        kernel = ServerKernel(self.kernel, file, current_backend())
        adapter, layer, table = (
            kernel.adapter,
            kernel.layer,
            kernel.adapter.table_today(kernel.layer),
        )
        if reason := adapter.other_backend(layer):
            warn(f"{reason}; a tuned file then does nothing")
        keys, fixed = adapter.rule.keys_for(self.batches, table), adapter.fixed_keys(layer)
        blank = FileResult(
            *("", "", kernel.name, layer.sizes, f"{self.kernel} {adapter.version}"),
            *(triton.__version__, device, "file" if table else "default", ""),
        )
        return Survey(
            file,
            adapter.rule,
            adapter.path(layer),
            adapter.destination(layer),
            keys,
            adapter.rule.tabulate(lambda tokens: kernel.entry_today(tokens) | fixed, keys),
            adapter.companions(layer),
            adapter.names_triton(layer),
            blank,
        )


Found = tuple[TunedFile, list[EntryResult]]


@dataclass
class EntryTask(TritonTask[Job, Found]):
    outputs: dict[TunedFile, OutputFile] = field(default_factory=dict)

    @cached_property
    def _kernels(self) -> dict[TunedFile, ServerKernel]:
        """Only the latest, since a layer's weights may take gigabytes."""
        return {}

    def prepare(self) -> None:
        _ = ADAPTERS[self.kernel].version, current_backend()

    def cost(self, item: Job) -> float:
        return item.key * item.file.N * (item.file.K or 0) * (item.file.topk or 1)

    def receive(self, value: Found) -> None:
        file, entries = value
        for each in entries:
            self.outputs[file].take(each)

    def run(self, item: Job) -> Found:
        if item.file not in self._kernels:
            self._kernels.clear()
            made = ServerKernel(self.kernel, item.file, current_backend(), **self.options)
            self._kernels[item.file] = made
        kernel, key = self._kernels[item.file], item.key
        budget = self.options["budget"] or Budget(item.configs)
        choice = self.winner_for(bound := kernel.bound(key, budget))
        assert choice.result is not None
        timed = bound.domain.find_all(Store().load(choice.problem).fastest_configs())
        fastest = [*dict.fromkeys([choice.point, *timed])]
        picks = select_entries(kernel, key, item.reach, fastest, choice.result.us, item.held)
        kept = kernel.adapter.rule.entry_for(key, item.held or {key: kernel.entry_today(key)})
        return item.file, [_result(kernel, each, kept, choice.problem.id) for each in picks]


def _result(kernel: ServerKernel, pick: Pick, kept: Entry, problem: str) -> EntryResult:
    if pick.winner is None:
        return EntryResult(pick.tokens, kept, False, pick.trials, problem)
    entry = kernel.entry_of(pick.winner)
    return EntryResult(pick.tokens, entry, True, pick.trials, problem, pick.reach)
