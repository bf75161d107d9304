"""The command line.

`main` names the module of each command, and turns errors into one line and an exit status. A
command is a typer function: it reads the options that `arguments` declares, calls a job or reads
the store, and passes the result to `view.display`.

Each kind of result has one function that gives its `View`, and one that gives its JSON. They are
beside its command, or for the vendor's library in `gemm_views`. `report` puts the views on a page.

A command imports torch and Triton only once it needs them, so those that read text start quickly.
"""
