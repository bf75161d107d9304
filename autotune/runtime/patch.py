"""The patch, which has us tune every `triton.autotune` kernel, and the summary that it prints.

Each Python process under `autotune run` loads this file by its path, so it imports little. The rest
of the package is imported when the first kernel is launched, and only if that is safe. `adopted`
then serves the launches, and `plain` those of the kernels that have no tuner.
"""

import atexit
import functools
import math
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from typing import Any

_TUNERS_MODULE = "triton.runtime.autotuner"
_OLDEST_TRITON = 3, 6

_users = 0


def patch_triton() -> AbstractContextManager[object]:
    """From now on, tune every `triton.autotune` kernel, here and in child processes.

    That includes the kernels that are already defined. As a context manager, it ends with the
    block. A summary goes to stderr when the process exits.
    """
    from autotune.programs import OFF, PATCH, startup_variables

    if os.environ.get(OFF):
        return ExitStack()
    _open_log()
    undo = patch_this_process()
    if PATCH not in os.environ:
        variables = startup_variables(os.environ, PATCH, "text")
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        undo.callback(os.environ.update, before)
        for name in variables.keys() - before.keys():
            undo.callback(os.environ.pop, name, None)
    return undo


def patch_when_imported(when_imported: Callable[[str, Callable[[Any], object]], None]) -> None:
    """Patch as soon as the program imports Triton, if it ever does. `sitecustomize` calls this."""
    _open_log()
    when_imported(_TUNERS_MODULE, lambda module: patch_this_process())


def is_patched() -> bool:
    return _users > 0


def patch_this_process() -> ExitStack:
    """Replace what every tuner and every `kernel[grid]` goes through, until the stack is closed.

    There is no summary, and no child is patched.
    """
    global _users
    tuner_class = import_module(_TUNERS_MODULE).Autotuner
    kernel_class = tuner_class.__base__
    tritons_run, tritons_bind = tuner_class.run, kernel_class.__getitem__
    launch: Any = None
    servers: dict[int, Any] = {}  # By id, since to hash a kernel is slow.

    @functools.wraps(tritons_run)
    def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _users:  # Someone else's wrapper has kept this one in place.
            return tritons_run(tuner, *args, **kwargs)
        nonlocal launch
        if launch is None:
            launch = _load_launcher(tuner.base_fn.__name__)
        return launch(tuner, tritons_run, args, kwargs)

    # A tuner launches through `run`, so only the program's own launches come this way.
    @functools.wraps(tritons_bind)
    def bind(kernel: Any, grid: Any) -> Any:
        if not _users or isinstance(kernel, tuner_class) or _is_dynamo_tracing():
            return tritons_bind(kernel, grid)
        if id(kernel) not in servers:
            servers[id(kernel)] = _load_server(kernel)
            import_module("weakref").finalize(kernel, servers.pop, id(kernel), None).atexit = False
        server = servers[id(kernel)]
        return functools.partial(server.launch, grid) if server else tritons_bind(kernel, grid)

    def uninstall() -> None:
        global _users
        _users -= 1
        if not _users and tuner_class.run is run:
            tuner_class.run = tritons_run
        if not _users and kernel_class.__getitem__ is bind:
            kernel_class.__getitem__ = tritons_bind

    if not _users:
        tuner_class.run, kernel_class.__getitem__ = run, bind
    _users += 1
    undo = ExitStack()
    undo.callback(uninstall)
    return undo


def _load_launcher(kernel: str) -> Callable[..., Any]:
    """Return our launcher, or else one that leaves all to Triton and has the summary say why."""
    try:
        _import_package()
        _start_compiling_if_new(kernel)
        launch: Callable[..., Any] = import_module("autotune.runtime.adopted").launch
    except (ImportError, AttributeError, TypeError) as error:  # A dependency is missing or old.
        reason = str(error)

        def step_aside(tuner: Any, tritons_run: Any, args: Any, kwargs: Any) -> Any:
            note_once(tuner.base_fn.__name__, "triton", reason=reason)
            return tritons_run(tuner, *args, **kwargs)

        return step_aside
    return launch


def _is_dynamo_tracing() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling()


def _load_server(kernel: Any) -> Any:
    """Return what serves a kernel that has no tuner, or None to leave its launches alone."""
    try:
        _import_package()
        return import_module("autotune.runtime.plain").server_for(kernel)
    except Exception as error:
        if _tunes_plain_kernels():
            note_for_summary("any kernel", "own", problem="", reason=str(error))
        return None


def _tunes_plain_kernels() -> bool:
    return bool(os.environ.get("AUTOTUNE_ALL") or os.environ.get("AUTOTUNE_KNOBS"))


def _import_package() -> None:
    """Import the copy that holds this file, which the program's Python need not have installed."""
    version = sys.modules["triton"].__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        raise ImportError(f"Triton {version} is too old for autotune")
    is_imported = "autotune" in sys.modules
    found = sys.modules["autotune"].__spec__ if is_imported else find_spec("autotune")
    origin = (found and found.origin) or ""  # A mere folder of that name has none.
    is_ours = os.path.exists(os.path.join(os.path.dirname(origin), "runtime", "adopted.py"))
    if (origin or is_imported) and not is_ours:
        raise ImportError("the program has an `autotune` module of its own")
    if not is_imported:
        package = os.path.dirname(os.path.dirname(__file__))
        spec = spec_from_file_location("autotune", os.path.join(package, "__init__.py"))
        assert spec and spec.loader
        spec.loader.exec_module(sys.modules.setdefault("autotune", module_from_spec(spec)))


def _start_compiling_if_new(kernel: str) -> None:
    """Start the compile server now, so that it gets ready while this process loads the rest."""
    from autotune import settings
    from autotune.device.fork_server import start_helpers
    from autotune.errors import AutotuneError
    from autotune.store.store import Store

    with suppress(AutotuneError):  # The launch will say what is wrong.
        if not (settings.frozen() or Store().summaries(kernel)):
            start_helpers(isolate=False)


# The summary covers all of a program's processes. The first patched one keeps a log in memory, so
# that nothing is left behind however it ends, and its descendants reach that log through /proc.

_LOG_VARIABLE = "AUTOTUNE_SUMMARY_LOG"
_LOG_NAME = "autotune-summary"
_MOST_NAMED = 6
_own_log = ""


def note_for_summary(kernel: str, lookup: str, **details: object) -> None:
    import json

    if path := _log_path():
        line = json.dumps({"kernel": kernel, "lookup": lookup, **details}) + "\n"
        with suppress(OSError), open(path, "ab", buffering=0) as log:
            log.write(line.encode())  # One write, so that ranks do not interleave.


note_once = functools.cache(note_for_summary)


def _open_log() -> None:
    global _own_log
    if (path := _log_path()) is None:
        path = _own_log = f"/proc/{os.getpid()}/fd/{_nameless_file()}"
        atexit.register(_print_summary, os.getpid())
    os.environ[_LOG_VARIABLE] = path


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):  # Some of conda's Pythons lack it.
        return os.memfd_create(_LOG_NAME)
    descriptor, name = import_module("tempfile").mkstemp(prefix=_LOG_NAME)
    os.unlink(name)
    return int(descriptor)


def _log_path() -> str | None:
    """Return None once the log's owner has ended or closed it: the path may then lead elsewhere."""
    for path in (_own_log, os.environ.get(_LOG_VARIABLE, "")):
        with suppress(OSError):
            if _LOG_NAME in os.readlink(path):
                return path
    return None


def _print_summary(owner: int) -> None:
    if os.getpid() != owner or (path := _log_path()) is None:
        return
    if not (os.path.getsize(path) or _tunes_plain_kernels()):
        return
    import json

    with open(path) as log:
        totals = _totals([json.loads(line) for line in log if line.endswith("\n")])
    is_json = os.environ.get("AUTOTUNE_PATCH") == "json"
    with suppress(OSError, ValueError):  # The program may have closed stderr.
        print(json.dumps(totals) if is_json else _summary_text(totals), file=sys.stderr)


def _totals(events: list[dict[str, Any]]) -> dict[str, Any]:
    def those(*lookups: str) -> list[dict[str, Any]]:
        return [event for event in events if event["lookup"] in lookups]

    def problems(*lookups: str) -> set[str]:
        return {event["problem"] for event in those(*lookups)}

    tuned = those("raced")
    speedups = [event["speedup"] for event in tuned if event["speedup"]]
    geomean = math.prod(speedup ** (1 / len(speedups)) for speedup in speedups)
    wrong: dict[str, int] = {}
    for event in tuned:
        wrong[event["kernel"]] = wrong.get(event["kernel"], 0) + event["wrong"]
    served = problems("raced", "hit")
    latest = {event["problem"]: event for event in those("own") if event["problem"] not in served}
    not_tuned: dict[str, list[str]] = {}
    partly_served = {event["kernel"] for event in those("raced", "hit")}
    for event in (*latest.values(), *those("note")):
        is_part = event["lookup"] == "own" and event["kernel"] in partly_served
        what = event["kernel"] + (" at some sizes" if is_part else "")
        not_tuned[event["reason"]] = sorted({*not_tuned.get(event["reason"], ()), what})
    kernels = {event["kernel"] for event in events}
    knobs = os.environ.get("AUTOTUNE_KNOBS", "").splitlines()
    named = {knob.partition(":")[0].strip() for knob in knobs}
    if unseen := named - {event["named"] for event in those("named")}:
        not_tuned["--knob names it, but no such kernel ran without a tuner"] = sorted(unseen)
    return {
        "kernels": len(kernels),
        "tuned": len(tuned),
        "seconds": round(sum(event["seconds"] for event in tuned), 2),
        "stored": len(problems("hit") - problems("raced")),
        "missed": len(problems("predicted", "nearest", "untuned")),
        "speedup": geomean if speedups else None,
        "wrong": {kernel: count for kernel, count in wrong.items() if count},
        "left_to_triton": {event["kernel"]: event["reason"] for event in those("triton")},
        "not_tuned": not_tuned,
    }


def _summary_text(totals: dict[str, Any]) -> str:
    lines = [
        "autotune: {kernels} kernel(s); {tuned} key(s) tuned in {seconds:.1f} s, "
        "{stored} found in the store".format(**totals)
    ]
    if speedup := totals["speedup"]:
        gain = f"winners are {speedup - 1:.0%} faster than the configs they had to beat, on average"
        lines.append(gain if speedup > 1 else "no config beat those that the program already had")
    if missed := totals["missed"]:
        lines.append(f"{missed} key(s) missed while frozen or capturing a graph, and ran untimed")
    if wrong := [f"{count} of {kernel}" for kernel, count in totals["wrong"].items()]:
        lines.append(f"configs rejected as wrong: {', '.join(wrong)}")
    for kernel, reason in totals["left_to_triton"].items():
        lines.append(f"left to Triton's tuner: {kernel}: {reason}")
    for reason, kernels in totals["not_tuned"].items():
        more = f" and {len(kernels) - _MOST_NAMED} more" if kernels[_MOST_NAMED:] else ""
        lines.append(f"not tuned: {', '.join(kernels[:_MOST_NAMED])}{more}: {reason}")
    if not totals["kernels"]:
        lines.append("no Triton kernel was launched from Python; `autotune profile` shows what ran")
    if totals["tuned"]:
        lines.append("`autotune report` has the details")
    return "\n  ".join(lines)
