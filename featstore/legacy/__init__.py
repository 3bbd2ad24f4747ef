"""Other formats: bare archives, HDF5, Kaldi, NumPy files and Lhotse manifests."""
