"""Fields: for each value of a JSON reply, how sure the model was, and whether it was overridden."""
