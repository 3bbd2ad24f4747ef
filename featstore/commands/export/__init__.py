"""The work behind `featstore export`."""
