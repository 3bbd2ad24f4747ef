"""Finds and decodes audio files, and computes filterbank features from them."""
