#!/bin/sh
# Find faster hipBLASLt solutions for a program's GEMMs, deploy them, and check that they run.
# This needs an AMD GPU, ROCm 6.4 or later, and hipblaslt-bench.
#
#     sh hipblaslt.sh python serve.py
set -eu

autotune capture -o gemms.log -- "$@"     # Log the GEMMs that the program asks for.
autotune race gemms.log --top 20          # Time the library's default against its other solutions.
autotune compare gemms.log --top 20       # Would a tuned Triton kernel be faster still?
autotune export override tuned.txt gemms.log
HIPBLASLT_TUNING_OVERRIDE_FILE=tuned.txt autotune verify -- "$@"
