"""First launches in another process, where a crash or an endless kernel does no harm."""
