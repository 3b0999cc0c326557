# Select contexts and learn dependencies with AutoFD.
enabled: true
