"""Checks of this machine, and a remedy for each problem that they find."""
