"""The order of epochs, and reading ahead. It knows positions, and nothing of what they hold."""
