"""What the commands do over many shapes, and on many GPUs.

A `Job` (job.py) turns each item into a value. `run_job` (run.py) runs one over its items: in this
process, in a process for each GPU, or on a Ray cluster (cluster.py).

A job that runs Triton kernels is a `WorkloadJob` (workload.py), with the command's `TuneOptions`:
- tune.py has `tune` and `compare`, survey.py has `probe` and `record`, and model.py has `model`.
- check.py, diff.py, explain.py and recheck.py serve a kernel's author, and share calls.py.
  diff.py runs on recording.py and agreement.py.

results.py has what they store. The jobs that run AMD's own programs are beside their commands.
"""
