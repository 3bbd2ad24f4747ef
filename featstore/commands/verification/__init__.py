"""Finding damage, for `verify` and `recover`."""
