"""HDF5 files: Lhotse's by key, and anyone's as a source."""
