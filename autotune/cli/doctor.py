import sys
from dataclasses import asdict

from autotune.cli import arguments
from autotune.doctor.builds import ask_builds, check_builds
from autotune.doctor.surroundings import (
    check_bench,
    check_environment,
    check_store,
    check_tensilelite,
)
from autotune.errors import TuningError
from autotune.terminal import print_json, say


def doctor(
    bench: arguments.BenchPath = None,
    tree: arguments.TensileTree = None,
    python: arguments.TreePython = sys.executable,
    json: arguments.Json = False,
) -> None:
    """Check the GPUs, torch, Triton, the vendor's tools, the store and the environment."""
    findings = [*check_builds(ask_builds()), check_bench(bench), check_tensilelite(tree, python)]
    findings += [*check_store(), *check_environment()]
    if json:
        print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            status = finding.status.upper() if finding.status == "problem" else finding.status
            say(f"{status:<8}{finding.topic}: {finding.text}")
            if finding.remedy:
                say(f"{'':<8}Remedy: {finding.remedy}")
    if problems := sum(finding.status == "problem" for finding in findings):
        raise TuningError(f"found {problems} problem{'s' * (problems > 1)}")
