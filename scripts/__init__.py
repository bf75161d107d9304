"""Set-up and benchmarks. Run a benchmark from the checkout, as `python -m scripts.NAME`."""
