"""What the commands do, apart from parsing and printing, which are in `featstore.cli`."""
