"""Changing a store that exists: remove, compact and relocate."""
