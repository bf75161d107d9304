"""The bundled operations: computations that commands can tune and compare by name.

`operation` says what an `Operation` is: arms that compute one result, and a reference. `gemms` and
`moe` define the bundled ones, and the layers that also give a server's kernels their inputs.
To add one, write a function that takes sizes, `device` and perhaps the result's `dtype`, makes the
inputs and returns an `Operation`. Name it in the `OPERATIONS` of any file here.
"""
