"""Tuning GEMMs in AMD's own libraries, by running AMD's tools. No Triton is involved.

hipBLASLt is ROCm's GEMM library. It ships thousands of precompiled kernels, called solutions, and
picks one for each GEMM by a heuristic. `hipblaslt` drives its benchmark program, and `race` uses
that to find a faster solution than the default. `deploy` writes the winners into a file that a
workload reads, in a format from `deployment_files` or `aiter`, and checks that they then run.

TensileLite is the generator that made those solutions, and it can make new ones. `tensile_names`
and `tensile_problem` recover a solution's parameters from its name. `tensile_search` improves on
them with candidates that `tensile_runner` has TensileLite build and time. `tensile_deploy` merges
the winner into hipBLASLt's source, and checks the rebuilt library.
"""
