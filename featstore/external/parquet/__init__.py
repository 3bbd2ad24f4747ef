"""Parquet files that describe the rows of embedding dumps."""
