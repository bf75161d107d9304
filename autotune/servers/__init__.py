"""Tuning the Triton kernels of model servers, and writing the JSON files that they read.

`listing` turns a model's config or a server's log into `TunedFile`s. For each file, `kernel` wraps
the server's own function so that the search can tune it, and decides which configs earn an entry.
`output` writes them. `jobs.model` runs those steps for `autotune model`.

To add a server:
1. Write one file like `aiter.py`, with the two subclasses that `server.py` describes: a `Server`,
   which names the files that a model needs, and an `Adapter`, which runs a file's kernel.
   Import torch and Triton only inside functions, because text commands load this package.
2. Add that `Server` to `SERVERS` in `listing.py`.
That is all if the server's kernels are of the four kinds in `TunedFile.op`, its entries name tiles
as `BLOCK_SIZE_M`, and it looks them up by one of the two rules in `space.size_table`. Another kind
of kernel also needs a layer in `ops` (see `kernel._layer_for`), and new knobs need a file in
`spaces/`. `inputs.misses` reads the servers' logs.

A server that copied vLLM's kernels and file names can subclass those in `vllm_sglang.py`.
"""
