"""Code that runs as another program's Python starts.

`autotune run`, `verify` and `profile` put the folder `on_path` on that program's PYTHONPATH. It
holds only a `sitecustomize`, so that it hides none of the program's modules. For `profile`, that
loads `recorder`.
"""
