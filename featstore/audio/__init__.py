"""Audio files to filterbank features."""
