"""Keeping trials from changing what the caller can see, and wrong configs from winning."""
