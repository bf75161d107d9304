"""The launches that a config makes, with the code that each runs."""

from dataclasses import dataclass, replace

from msgspec import structs

from autotune.authoring.calls import TunedCall
from autotune.authoring.occupancy import occupancy
from autotune.authoring.results import LaunchFigures
from autotune.backends.backend import Backend
from autotune.backends.binary import Binary
from autotune.backends.compile_pool import POOL
from autotune.backends.triton_api import LAUNCH_RECEIVER, Launch, Source
from autotune.errors import TuningError
from autotune.tuning.builder import Builder
from autotune.tuning.dry_run import start_configs_used
from autotune.tuning.hooks import Hooks
from autotune.tuning.trials import Trials


@dataclass(frozen=True)
class CompiledLaunch:
    launch: Launch
    source: Source | None
    binary: Binary | None
    figures: LaunchFigures


def launches_of(call: TunedCall) -> list[CompiledLaunch]:
    bound, launches = replace(call.bound), list[Launch]()
    if bound.backend.device != "meta":
        with (trials := Trials(bound)).open():
            launches = trials.launches(call.point)
    elif failure := Builder(bound).build([call.point])[call.point].failure:
        raise TuningError(f"{bound.tunable.name} fails with {call.point}: {failure.reason}")
    else:
        inner_calls = start_configs_used(bound.backend)
        with bound.host_state.restored(), inner_calls, LAUNCH_RECEIVER.set(launches.append):
            Hooks(bound).launch(bound, bound.candidate(call.point))
    return [_compiled(launch, bound.backend) for launch in launches]


def _compiled(launch: Launch, backend: Backend) -> CompiledLaunch:
    target, programs, code = backend.target, launch.programs, backend.code_for(launch)
    last_wave = programs and (programs - 1) % target.cu_count + 1
    figures = LaunchFigures(kernel=launch.kernel.__name__, programs=programs, last_wave=last_wave)
    if source := code if isinstance(code, Source) else None:
        POOL.compile([source], target.lds_bytes)
    if not isinstance(binary := POOL.compiled[source.id] if source else code, Binary):
        return CompiledLaunch(launch, None, None, figures)
    resident, capped_by = occupancy(binary, target) or (None, None)
    read = ("warps", "registers", "spills", "lds_bytes", "load_bytes", "matrix_instruction")
    figures = structs.replace(
        figures,
        **{name: getattr(binary, name) for name in read},
        occupancy=resident,
        capped_by=capped_by,
        code=binary.digest[:16],
    )
    return CompiledLaunch(launch, source, binary, figures)
