"""Where configs are compiled, launched and timed."""
