"""Reading and writing tables, databases and result directories."""
