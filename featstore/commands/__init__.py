"""The work behind the commands that check, export or look inside data."""
