"""The search for a fast config. It knows nothing of Triton, torch or GPUs.

`descent.descend` walks a `Domain` (the configs that one call may use) and asks a `bench.Bench` to
time them. There are three benches: a kernel on a device (in `tuning`), TensileLite (in `amd`), and
recorded timings (in `replay`), on which the search is tested without a GPU.

`ranking` decides which candidates the descent tries first, with a Gaussian process over the numbers
that `features` makes of a config. `verdict` decides whether a difference in time is real.
"""
