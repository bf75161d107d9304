"""Running a workload over shapes: to tune it, probe it or record its whole space."""
