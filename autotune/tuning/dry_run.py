from autotune.tuning.builder import (
    INTERCEPTOR,
    Rehearsal,
    calls_intercepted,
    rehearse,
    start_configs_used,
)

__all__ = ["INTERCEPTOR", "Rehearsal", "calls_intercepted", "rehearse", "start_configs_used"]
