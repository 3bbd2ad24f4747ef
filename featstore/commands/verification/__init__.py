"""The work behind `featstore verify`."""
