"""SQL queries over the posterior distribution of the clean table, by sampling possible worlds."""
