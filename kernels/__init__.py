"""The bundled kernels. Their spaces are in `autotune.spaces`."""
