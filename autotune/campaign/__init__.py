"""Many shapes on many GPUs: each command's task, the scheduler and its workers."""
