"""The archive format of spec/format.md: bytes in, values out, no I/O."""
