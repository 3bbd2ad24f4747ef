"""Byte ranges from local files and URLs, and the handle cache."""
