"""State as plain items, as CBOR, and as files."""
