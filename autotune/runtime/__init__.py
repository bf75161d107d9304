"""Tuning on a device. Compile workers import this package, so it must stay empty of torch."""
