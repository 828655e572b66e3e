"""Programs that a build copies into its VM. They use the standard library alone."""
