"""Takes one call from its arguments to a stored winner. Each module builds on those before it.

- `tunable` is what the decorator was given: a kernel or a Python function, and its options.
- `call` binds a call to a backend, finds the configs open to it, and names it for the store.
- `rehearsal` runs the call's Python code with its launches skipped.
- `builder` learns from a rehearsal what a config needs, and compiles it.
- `bench` really launches configs, to check and time them. It is all that the search sees of a call.
- `search` runs the search on a bench, starting from what the store knows and saving as it goes.

`own_launch` makes a tunable of a program's launch of a kernel that has no tuner.
`probe` stops after the builder, and so needs no GPU. A *point* is a config in hashable form.
"""
