"""The lilcom codec: chunk headers, and the calls to the kernel."""
