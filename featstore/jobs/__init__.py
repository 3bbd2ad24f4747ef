"""The jobs that fill a store, `extract` and `convert`, and the engine that they share."""
