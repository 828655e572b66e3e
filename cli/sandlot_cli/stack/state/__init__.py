"""What a stack keeps on disk: its data folder, its runtime folder, its logs and its address."""
