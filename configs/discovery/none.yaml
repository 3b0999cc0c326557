# Use the nearest columns as contexts, and learn no dependencies.
enabled: false
