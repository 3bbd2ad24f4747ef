"""Benchmarks. Each checks the values that it times, and prints ratios from one run."""
