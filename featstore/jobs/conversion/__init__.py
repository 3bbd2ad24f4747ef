"""Fills a store from other formats, Lhotse manifests and other stores."""
