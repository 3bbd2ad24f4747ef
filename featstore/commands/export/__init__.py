"""Writing a store in other formats."""
