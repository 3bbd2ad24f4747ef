"""The work behind `featstore info`, `ls`, `stats` and `plot`."""
