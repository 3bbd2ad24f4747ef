"""Turns requests for stored values into arrays and batches. `read.read` is the entry point."""
