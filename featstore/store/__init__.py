"""Stores: many archives, read by id through one index."""
