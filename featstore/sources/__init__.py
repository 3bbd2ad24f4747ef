"""Other programs' formats, a folder or file for each, and what their readers share."""
