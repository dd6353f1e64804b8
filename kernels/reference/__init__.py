"""Every op in plain torch."""
