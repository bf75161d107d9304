from autotune.checking.tensors import Observer, kernel_access, record_launches

__all__ = ["Observer", "kernel_access", "record_launches"]
