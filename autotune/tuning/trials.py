from autotune.tuning.bench import Trials, launches_made

__all__ = ["Trials", "launches_made"]
