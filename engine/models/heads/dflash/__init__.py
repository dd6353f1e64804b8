"""DFlash, DSpark and DFlash2: heads that draft a whole block of tokens in one pass."""
