"""The codecs that use Rice chunks (spec/rice.md)."""
