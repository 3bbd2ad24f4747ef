"""Kaldi's arks and script files."""
