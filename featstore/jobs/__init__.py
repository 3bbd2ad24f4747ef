"""The engine of every job that fills a store: locks, resuming, workers, Ray and the report."""
