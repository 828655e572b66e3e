"""How one region's api works with the others. Each region is a cell with its own database."""
