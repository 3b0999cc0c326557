# Only typos and changes of letter case or spacing.
error_types: typo,case
