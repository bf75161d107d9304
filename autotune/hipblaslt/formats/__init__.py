"""The files by which a workload is told which solutions to use."""
