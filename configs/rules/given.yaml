# Use the rules file that the data config names, if any.
enabled: true
