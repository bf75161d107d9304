"""Running a task over many shapes: here, on each GPU of this machine, or on a Ray cluster."""
