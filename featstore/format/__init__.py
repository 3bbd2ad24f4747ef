"""Packs and parses the bytes of an archive, as spec/format.md defines them. It does no I/O."""
