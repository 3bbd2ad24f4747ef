"""Fault trials and fuzzers. The tests run each briefly; the tools run them at length."""
