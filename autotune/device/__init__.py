"""Where configs are compiled, launched and timed.

The rest of autotune is handed a `Backend`, which is a GPU or one of two stand-ins for it. Its
timers (`timing`) take samples in shuffled turns and draw verdicts from them. Its compile pool
(`compile`) compiles configs in parallel, and a `sandbox` tries a launch in another process. Those
two do their work in forks of a server (`fork_server`), so that a crash costs one config.
`binary` and `machine_code` read compiled code. `triton_api` wraps the private parts of Triton.
"""
