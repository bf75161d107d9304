"""Stand-ins for a checkout of hipBLASLt, in each layout that its TensileLite has had."""

from autotune.amd.tensile_names import KNOWN
from autotune.amd.tensile_runner import LOGIC

CLIENT = "build_tmp/tensilelite/client/tensilelite-client"
LAYOUTS = ("old", "renamed", "newest")

_RUN = """
import os, sys
os.execvp("Tensile", ["Tensile", *sys.argv[1:]])
"""
# Like the real one, it pairs files by name, and rewrites what it is given.
_MERGE = """
import pathlib, sys, yaml
base, added, out = map(pathlib.Path, sys.argv[1:4])
for path in added.iterdir():
    ours, theirs = (yaml.safe_load((folder / path.name).read_text()) for folder in (added, base))
    if not theirs[5]:
        sys.exit("ValueError: it has no solutions")
    theirs[7] += [[size, [len(theirs[5]), score]] for size, (_, score) in ours[7]]
    theirs[5] += ours[5]
    (out / path.name).write_text(yaml.dump(theirs, default_flow_style=None))
    (base / path.name).write_text("rewritten")
"""
_MAIN = f"""
import sys
exec({{"run": {_RUN!r}, "merge-library": {_MERGE!r}}}[sys.argv.pop(1)])
"""
_VALID = f"validParameters = dict.fromkeys({KNOWN!r}, -1)\n"
_OLD = _VALID + "validParameters['StreamK'] = [0, 1, 2, 3]"
_STRICT = (
    _VALID
    + """
validParameters |= {"StreamK": [0, 3, 4, 5], "GlobalReadPerMfma": [0.0, 1.0]}
validParameters |= {"SwInstructionPrefetch": [False, True], "LocalWritePerMfma": [0.5, -1, 0]}
_expectedParamTypes = {n: set(map(type, v)) for n, v in validParameters.items() if v != -1}
"""
)
_FILES = {
    "old": {
        "Tensile/Common/ValidParameters.py": _OLD,
        "Tensile/Tensile.py": "# --prebuilt-client",
        "Tensile/bin/Tensile": _RUN,
        "Tensile/bin/TensileCreateLibrary": "",
        "Tensile/Utilities/merge.py": _MERGE,
    },
    "renamed": {
        "tensilelite/Common/ValidParameters.py": _STRICT,
        "tensilelite/Tensile.py": "# --prebuilt-client",
        "tensilelite/ClientWriter.py": "# invoke build-client",
        "tensilelite/bin/Tensile": _RUN,
        "tensilelite/bin/TensileCreateLibrary": "",
        "tensilelite/bin/TensileMergeLibrary": _MERGE,
        CLIENT: "",
    },
    "newest": {
        "tensilelite/Common/ValidParameters.py": _STRICT,
        "tensilelite/__init__.py": "",
        "tensilelite/__main__.py": _MAIN,
    },
}


def a_checkout(folder, layout, logic=None):
    """`logic` gives the shipped files' texts, by their paths below `asm_full`."""
    files = {f"tensilelite/{name}": text for name, text in _FILES[layout].items()}
    files |= {f"{LOGIC}/{name}": text for name, text in (logic or {}).items()}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder
