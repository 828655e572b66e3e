"""What one region's api does with the others'. Each is a cell with a record of its own."""
