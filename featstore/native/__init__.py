"""The native kernel: its loader, and its sources by subject and by instruction set."""
