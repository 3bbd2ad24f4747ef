"""Arrays to chunks and back: lilcom, grid and lossless, on the kernel or its fallback."""
