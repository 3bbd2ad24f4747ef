"""Other programs' formats. `formats.py` has the table of them, and `scan_files`."""
