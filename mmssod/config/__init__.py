"""Loading, validating, comparing and serializing configs, and building from them."""
