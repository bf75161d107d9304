from autotune.device.timing import Comparison, Timing, compare

__all__ = ["Comparison", "Timing", "compare"]
