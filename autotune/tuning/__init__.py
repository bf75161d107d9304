"""Takes one call from its arguments to a stored winner. Each module builds on those before it.

- `tunable` is what the decorator was given: a kernel or a Python function, and its options.
- `call` binds a call to a backend, finds the configs open to it, and names it for the store.
- `dry_run` runs the call's Python code with its launches skipped, to learn what it would compile.
- `builder` compiles configs, and drops those that are too large or that repeat another's code.
- `trials` really launches a config, on private copies of what it writes, and has that checked.
- `bench` builds, checks and times a batch of configs. It is all that the search sees of a kernel.
- `search` runs the search on a bench, starting from what the store knows and saving as it goes.

`probe` stops after the builder, and so needs no GPU. A *point* is a config in hashable form.
"""
