"""`probe` compiles a kernel's configs with no GPU, and shows what became of each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from autotune.cli import arguments
from autotune.cli.arguments import Destination, SearchFlags, ShapeFlags, with_flags
from autotune.cli.view import COMPILED_ONLY, View, display
from autotune.errors import InputError
from autotune.inputs.models import DEFAULT_BATCHES
from autotune.inputs.reading import batches_from
from autotune.inputs.rows import Shape
from autotune.jobs.results import terms_for
from autotune.jobs.run import run_and_join
from autotune.servers.listing import SERVERS, config_in, wanted_for_model
from autotune.servers.server import ServerCall
from autotune.space.domain import ProductDomain
from autotune.space.space import is_space_text
from autotune.space.values import changes, encode, show
from autotune.targets import target_named
from autotune.terminal import progress

if TYPE_CHECKING:  # This loads torch and Triton.
    from autotune.tuning.probe import Probe

_WHY_EMULATED = (
    "tl.dot_scaled fell back to bf16. Only gfx950 and Blackwell have scaled instructions, and "
    "gfx950's take a tile of at least 16x16x128, or 32x32x64 with matrix_instr_nonkdim=32."
)


@with_flags
def probe(
    kernel: arguments.Kernel,
    shapes: ShapeFlags,
    ep: arguments.Ep = False,
    target: Annotated[str, typer.Option(help="gfx942, gfx950, gfx1201, sm_90...")] = "gfx942",
    space: arguments.SpaceFile = None,
    limit: Annotated[int, typer.Option(min=1, help="Configs to compile, from the start.")] = 64,
    config: arguments.Config = None,
    knobs: Annotated[
        bool, typer.Option("--knobs", help="Move each knob, and say what it does.")
    ] = False,
    narrow: Annotated[
        Path | None, typer.Option(help="Do as --knobs, and write what is left of the space here.")
    ] = None,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each config's TTGIR and assembly.")
    ] = None,
    json: arguments.Json = False,
) -> None:
    """Compile a kernel's space for a target, with no GPU, and show what is dropped and why.

    KERNEL may also be vllm, sglang or aiter, with a model's config.json as its shape.
    """
    gpu = target_named(target)
    options = SearchFlags(space).read(dtype=shapes.dtype, layout=shapes.layout, target=gpu)
    options = replace(options, isolate=None, config=config)
    if config and (knobs or narrow):
        raise InputError("--config names one config, which leaves --knobs and --narrow no space")
    if dump:
        dump.mkdir(parents=True, exist_ok=True)
    destination = Destination(narrow, is_space_text) if narrow else None
    items: Sequence[Any]
    if kernel in SERVERS:
        if not shapes.shapes or len(shapes.shapes) > 1 or shapes.dtype or shapes.layout:
            raise InputError(
                f"probe {kernel} takes one model's config.json, --tp, --ep and --batch"
            )
        wanted = wanted_for_model(config_in(Path(shapes.shapes[0])), kernel, shapes.tp or 1, ep)
        batches = batches_from(shapes.batch) or DEFAULT_BATCHES
        items = [ServerCall(file, tokens) for file in wanted.files(gpu.arch) for tokens in batches]
    elif ep:
        raise InputError("--ep is for a server's kernels")
    else:
        items = shapes.read()

    from autotune.jobs.survey import ProbeJob

    def show(found: list[tuple[Shape, "Probe"]]) -> None:
        views = chain.from_iterable(starmap(probe_views, found))
        display(json, starmap(probe_json, found), views)

    if not items:  # The model has no layer that the server tunes.
        show([])
    job = ProbeJob(kernel, options, limit, knobs or bool(narrow), dump)
    probes = [probed for _, probed in run_and_join(job, items, show)]
    if destination:
        progress(f"wrote {destination.write(_narrowed(probes))}")


def _narrowed(probes: Sequence["Probe"]) -> str:
    if len({each.kernel for each in probes}) != 1 or probes[0].space is None:
        raise InputError("--narrow writes the space of one kernel")
    kept = [
        (each.domain, {axis: knob.values for axis, knob in each.knobs.items()})
        for each in probes
        if isinstance(each.domain, ProductDomain)
    ]
    return probes[0].space.narrowed_text(probes[0].target, kept)


def probe_views(shape: Shape, probe: "Probe") -> Iterator[View]:
    """Yield what the rules removed, how each config compiled, and what each knob does."""
    shares, arch = probe.rule_shares, probe.target.arch
    regime = f", regime {probe.domain.regime}" if probe.domain.regime else ""
    estimated = "" if shares.exact else " (estimated from a sample)"
    rules = {rule: share for rule, share in shares.removed.items() if share}
    yield View(
        title=f"{probe.kernel} {shape.text} for {arch}{regime}",
        where=COMPILED_ONLY,
        intro=[f"Rules remove {shares.removed_share:.1%} of {shares.size:,} points{estimated}."],
        rows=[{">removed": f"{share:.1%}", "rule": rule} for rule, share in rules.items()],
    )
    if not probe:
        return

    first, notes = probe[0].point.data, []
    if emulated := sum(probed.scaled_dot == "emulated" for probed in probe):
        notes.append(f"In {emulated} config(s) {_WHY_EMULATED}")
    if not probe.knobs:
        notes += [f"{knob} never changed the code" for knob in probe.inert_knobs]
    statuses = Counter(probed.status for probed in probe).most_common()
    yield View(
        intro=[f"The first row is {show(first)}. The others show how they differ."],
        rows=[
            {
                "config": show(changes(first, probed.point.data)) or "first",
                "status": probed.status,
                f">{terms_for(arch).memory}": probed.lds_bytes,
                ">registers": probed.registers,
                ">spills": probed.spills,
                ">load bytes": probed.load_bytes,
                "matrix instruction": probed.matrix_instruction,
                "reason": probed.reason
                or ("dot_scaled is emulated" if probed.scaled_dot == "emulated" else ""),
            }
            for probed in probe
        ],
        summary=", ".join(f"{count} {status}" for status, count in statuses),
        notes=notes,
    )
    yield View(
        rows=[
            {
                "knob": axis,
                "is": knob.kind,
                "values to search": show(encode(knob.values)),
                "reason": knob.reason,
            }
            for axis, knob in probe.knobs.items()
        ]
    )


def probe_json(shape: Shape, probe: "Probe") -> dict[str, Any]:
    fields = "status reason lds_bytes registers spills load_bytes matrix_instruction scaled_dot"
    return {
        "kernel": probe.kernel,
        "shape": shape.sizes,
        "source": "compile-only",
        "target": probe.target.arch,
        "regime": probe.domain.regime,
        "points": probe.rule_shares.size,
        "removed": probe.rule_shares.removed,
        "removed_is_exact": probe.rule_shares.exact,
        "inert_knobs": probe.inert_knobs,
        "knobs": {
            axis: {"kind": knob.kind, "values": encode(knob.values), "reason": knob.reason}
            for axis, knob in probe.knobs.items()
        },
        "configs": [
            {"config": probed.point.data} | {name: getattr(probed, name) for name in fields.split()}
            for probed in probe
        ],
    }
