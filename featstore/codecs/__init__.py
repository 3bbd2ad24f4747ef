"""Arrays to chunks and back: lilcom, grid and lossless."""
