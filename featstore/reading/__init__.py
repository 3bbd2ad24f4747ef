"""Reads by key from any kind of file: on the kernel where it can, and otherwise in Python."""
