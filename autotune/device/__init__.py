"""Where configs are compiled, launched and timed.

The rest of autotune is handed a `Backend`, and reaches this package through it. `backend` defines
that class and the two backends that need no GPU. `gpu` has the real one, and `current_backend`,
with which an entry point picks a backend.

A backend offers three services. Its timers (`timing`) take samples in shuffled turns, from which
`comparison` draws verdicts. Its compile pool (`compile`) compiles configs in parallel, and its
sandbox (`sandbox`) tries a launch in another process. Those two do their work in forks of a server
(`fork_server`), so that a crash costs one config. `triton_api` wraps the private parts of Triton.
"""
