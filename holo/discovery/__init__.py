"""Structure learning: context columns for the model, and rule mining for the `discover` command."""
