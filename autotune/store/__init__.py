"""Measurements and winners on disk."""
