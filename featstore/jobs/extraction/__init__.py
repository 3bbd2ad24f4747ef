"""Fills a store with what a function gives, or with the features of audio files."""
