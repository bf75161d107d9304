"""Everything that is kept on disk, and its format.

A *problem* is a kernel, a key and a device. Its *record* holds each config's times or failure, and
the *result* of each finished search (`records`). The `Store` is a folder with a JSON file for each
record, and for other commands' results. A *table* is many records in one file, to commit and ship
(both in `store`, with the files' format). `misses` says why a problem has no stored winner.

Only an entry point builds a `Store()` from the environment. All other code is given one.
"""
