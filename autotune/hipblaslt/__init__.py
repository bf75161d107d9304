"""The bridge to hipBLASLt: a workload's GEMMs, races among solutions, and deploying the winners."""
