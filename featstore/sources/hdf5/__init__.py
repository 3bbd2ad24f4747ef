"""HDF5 files: reading Lhotse's by key, and scanning any of them as a source."""
