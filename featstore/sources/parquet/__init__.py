"""Parquet and Arrow tables: as samples, or as the ids of the rows of embedding dumps."""
