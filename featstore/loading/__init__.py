"""Shuffled loading: the sampler, crops and prefetch, given a function that reads."""
