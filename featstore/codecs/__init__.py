"""Arrays to chunks and back: lilcom, on the kernel or its fallback, and lossless."""
