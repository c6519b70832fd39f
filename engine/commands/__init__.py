"""One module per command: `configure` declares its options and `run` carries it out."""
