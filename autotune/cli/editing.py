from autotune.cli.tune import diff, explain, recheck

__all__ = ["diff", "explain", "recheck"]
