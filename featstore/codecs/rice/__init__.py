"""Rice chunks (spec/rice.md). All but codec.py is the kernel's work in NumPy, byte for byte."""
