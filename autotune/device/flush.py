"""Old names for what is now in `gpu`."""

from autotune.device import gpu

BLOCK, new_zeros, read_zeros = gpu.FLUSH_BLOCK, gpu.new_zeros, gpu.flush_kernel
