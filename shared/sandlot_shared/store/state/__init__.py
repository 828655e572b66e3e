"""Working state that is not derived from events, so a rebuild of projections leaves it alone."""
