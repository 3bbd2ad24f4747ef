"""Whole jobs: convert, extract, export, verify and recover."""
