"""Files behind URLs. Imported only when one is used, since fsspec and asyncio are slow to load."""
