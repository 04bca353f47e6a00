"""The content-addressed artifact cache: keys, manifests and storage."""
