"""Tables, importers, decoding, the frame store and class vectors."""
