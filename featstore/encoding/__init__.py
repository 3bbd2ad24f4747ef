"""Turns groups of items into the blocks that an archive stores."""
