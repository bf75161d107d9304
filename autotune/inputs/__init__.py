"""From what the user names on the command line to the shapes or GEMMs to work on.

`reading` is the way in. It tells a file's format by its structure and calls a reader:

- `lists` reads what people write: tables, typed shapes, YAML and JSON.
- `models` works out the GEMMs of a language model from its `config.json`, with `model_weights`
  and `quantisation`. `misses` reads what a server's log says it found no tuned config for.
- `logs`, `bench_text` and `profiler` read what hipBLASLt, rocBLAS, TunableOp, their benches and
  torch's profiler write.

What any reader finds becomes a `ShapeRow`. The module of that class converts rows to what a command
needs: a `Shape`, which is sizes by name for any kernel, or a `Demand`, which is one of hipBLASLt's
GEMMs with its number of calls. `gemm` defines `Gemm` and `Demand`. Only a model loads torch.

Two modules stand apart. `profile` finds where a workload's GPU time goes, and `metric` reads a
figure from what a workload prints.
"""
