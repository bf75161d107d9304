"""What may be tried.

A kernel's author declares a `space.Space`: axes of values, `rules` over them, and regimes such as
decode and prefill. Binding it to one call on one GPU gives a `domain.Domain`, the set of points
that a search may visit. A plain list of `triton.Config` becomes a domain too.

`values` has the `Point`, which is a config in a form that can be hashed and stored, and the buckets
that let calls share a winner. `size_table` says how servers look a config up by batch size.
"""
