"""The bundled kernels. Their spaces are in `autotune.spaces`.

`gemm`, `scaled_gemm`, `block_gemm`, `mxfp4_gemm`, `gluon_gemm` and `moe` each hold a function for
users, a float32 reference and the tuned function. `gemm` is the one to read, or to copy, first.
The other files hold the device code that those share, and the host code that launches it.

A stored winner names a digest of all the code that its kernel reaches. So any edit here, except to
a comment or a docstring, makes users tune that kernel again.
"""
