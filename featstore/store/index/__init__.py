"""The store index, which maps ids to keys: its bytes, reading it and building it."""
