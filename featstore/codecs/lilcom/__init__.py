"""The lilcom codec: chunk headers, the kernel's calls and their fallback."""
