"""Regular languages: patterns, formats and number ranges, as expressions that can be intersected and negated."""
