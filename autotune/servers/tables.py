"""Old names, until their users have moved."""

import json

from autotune.servers.export import Written, for_aiter, for_vllm, write_config_files
from autotune.space.size_table import Bounds, Nearest, read_json_table
from autotune.space.size_table import SizeRule as Rule
from autotune.space.size_table import SizeTable as Table
from autotune.space.values import Data as Entry

__all__ = [
    "Bounds",
    "Entry",
    "Nearest",
    "Rule",
    "Table",
    "Written",
    "for_aiter",
    "for_vllm",
    "read_json_table",
    "write_config_files",
]

json_table_text = json.dumps
