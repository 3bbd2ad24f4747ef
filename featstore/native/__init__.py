"""The C++ kernel: its loader, and its sources in a folder for each subject and instruction set."""
