"""`autotune model`: tuning a server's kernels, and writing the files that the server reads.

It takes two jobs. `SurveyJob` asks the installed server about each file. `EntryJob` then tunes one
batch size of one file at a time, and the caller's process writes each entry as it arrives.
"""

import math
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import triton

from autotune.errors import InputError
from autotune.jobs.job import TuneOptions
from autotune.jobs.run import run_job
from autotune.jobs.workload import WorkloadJob
from autotune.search.descent import Budget
from autotune.search.ranking import EXPERIENCED
from autotune.servers.kernel import Selection, ServerKernel, finalists
from autotune.servers.listing import SERVERS, WantedFiles
from autotune.servers.output import EntryResult, FileResult, FileSurvey, OutputFile
from autotune.servers.server import ServerCall, TunedFile

BUDGETS = {EXPERIENCED: 48, 18: 32, math.inf: 24}
"""Until a kernel has had this many searches, each may try that many configs."""


def tune_model(
    wanted: WantedFiles,
    folder: Path,
    batches: Sequence[int],
    options: TuneOptions,
    show: Callable[[list[FileResult]], None],
    ray: str | None,
) -> None:
    """Tune every wanted file. Whatever ends the run, the entries so far are written and shown."""
    survey_job = SurveyJob(wanted.server, TuneOptions(), folder.absolute(), batches)
    [surveys] = run_job(survey_job, [wanted], ray=ray)
    outputs = [OutputFile(survey, batches, survey_job.store) for survey in surveys]
    if not outputs:
        show([])
        return
    job = EntryJob(wanted.server, options, {output.survey.file: output for output in outputs})
    entries = list(entries_to_tune(outputs))
    run_job(job, entries, lambda _: show([output.result for output in outputs]), ray)


@dataclass
class SurveyJob(WorkloadJob[WantedFiles, list[FileSurvey]]):
    """This is a job so that it runs beside the GPUs: a cluster's head may have no server."""

    output: Path
    batches: Sequence[int]

    def prepare(self) -> None:
        _ = SERVERS[self.kernel].version  # A server's name stands for its kernels.
        if not self.backend.has_real_times:
            raise InputError("a server's files need a GPU's times; unset TRITON_INTERPRET")

    def run(self, item: WantedFiles) -> list[FileSurvey]:
        with (server := SERVERS[self.kernel]).failures_named():
            files = item.files_to_tune(device := server.device_name(), self.backend.target.arch)
            return [self._survey(file, device) for file in files]

    def _survey(self, file: TunedFile, device: str) -> FileSurvey:
        kernel = ServerKernel(self.kernel, file, self.backend)
        server, adapter, table = kernel.server, kernel.adapter, kernel.adapter.table_today()
        keys, fixed = server.rule.keys_for(self.batches, table), adapter.fixed_knobs()
        today = server.rule.tabulate(lambda tokens: kernel.entry_today(tokens) | fixed, keys)
        path, destination = str(self.output / adapter.path()), adapter.destination()
        if isinstance(destination, Path):
            install = shlex.join(["cp", path, str(destination)])
        else:
            install = f"export {destination}={shlex.quote(str(self.output))}"
        blank = FileResult(
            path=path,
            folder=str(self.output),
            kernel=kernel.name,
            sizes=kernel.sizes,
            software=f"{self.kernel} {server.version}",
            triton=triton.__version__,
            device=device,
            against="file" if table else "default",
            install=install,
        )
        companions = adapter.companions()
        return FileSurvey(
            file, server.rule, keys, today, companions, adapter.accepts_triton_version, blank
        )


def entries_to_tune(outputs: Iterable[OutputFile]) -> Iterator[ServerCall]:
    """Begin each file with keys that lie far apart, so that later searches can learn from them."""
    searched = Counter[str]()
    for output in outputs:
        keys, file = output.tuned_keys, output.survey.file
        first = [keys[len(keys) * sixths // 6] for sixths in (2, 5, 4)]
        for key in dict.fromkeys([*first, *reversed(keys)]):
            configs = next(BUDGETS[limit] for limit in BUDGETS if searched[file.op] < limit)
            yield ServerCall(file, key, configs)
            searched[file.op] += 1


@dataclass
class EntryJob(WorkloadJob[ServerCall, tuple[TunedFile, list[EntryResult]]]):
    outputs: dict[TunedFile, OutputFile]

    @cached_property
    def _kernels(self) -> dict[TunedFile, ServerKernel]:
        """Holds only the latest file's kernel, since a layer's weights may take gigabytes."""
        return {}

    def prepare(self) -> None:
        _ = SERVERS[self.kernel].version, self.backend

    def cost(self, item: ServerCall) -> float:
        return item.tokens * item.file.N * (item.file.K or 0) * (item.file.topk or 1)

    def run(self, item: ServerCall) -> tuple[TunedFile, list[EntryResult]]:
        file, key, options = item.file, item.tokens, self.options
        if file not in self._kernels:
            self._kernels.clear()
            kernel = ServerKernel(self.kernel, file, self.backend, options.space, options.isolate)
            self._kernels[file] = kernel
        kernel = self._kernels[file]
        bound = kernel.bound(key, options.budget or Budget(item.configs))
        choice = self.winner_for(bound)
        assert choice.result is not None
        timed = bound.domain.find_all(self.store.load(choice.problem).fastest_configs())
        us = choice.result.us
        candidates = finalists([*dict.fromkeys([choice.point, *timed])], us)
        reach = kernel.server.rule.reach(key, self.outputs[file].keys)
        with Selection(kernel, self.outputs[file].held, choice.problem.id, us) as selection:
            return file, selection.select(key, reach, candidates)

    def receive(self, value: tuple[TunedFile, list[EntryResult]]) -> None:
        file, results = value
        for result in results:
            self.outputs[file].take(result)
