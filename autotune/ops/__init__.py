"""The bundled operations: computations that commands can tune and compare by name.

`operation` says what an `Operation` is: inputs, arms that compute them, and a reference. `gemms`
and `moe` define the bundled ones, and the layers that also give a server's kernels their inputs.
To add an operation, put a subclass of `Operation` in any file here.
"""
