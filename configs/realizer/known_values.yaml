# Suggest only values that occur in the table.
rewrites: false
