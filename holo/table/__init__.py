"""In-memory text tables, the number and date formats of their columns, and their integer encoding."""
