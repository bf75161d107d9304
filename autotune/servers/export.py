"""These have moved to `output.py`."""

from autotune.servers.output import Merge, Written, for_aiter, for_vllm, write_config_files

__all__ = ["Merge", "Written", "for_aiter", "for_vllm", "write_config_files"]
