"""The `holo` command. Commands import heavy libraries in their bodies, so `holo --help` starts quickly."""
