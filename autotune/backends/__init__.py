"""Where a candidate runs: a GPU, Triton's interpreter, or a compiler with no device."""
