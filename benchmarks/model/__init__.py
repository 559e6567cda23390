"""Whole-model speed. See `python -m benchmarks.model --help`."""
