"""Where a diff, an explanation or a recheck was made."""

from autotune.authoring.results import ShapeResult


def provenance(result: ShapeResult) -> str:
    gpu, triton = f"{result.arch}, {result.cu_count} CUs", f"Triton {result.triton}"
    if result.source == "interpreted":
        return f"INTERPRETED by {triton} on the CPU; the times say nothing of a GPU"
    where = f"{result.device} ({gpu})" if result.device else gpu
    return f"{where}, {triton}" + ": COMPILED ONLY, nothing ran" * (result.source != "device")
