"""The cache on a local disk, for files on servers and on slow mounts."""
