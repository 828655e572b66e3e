"""Starting a stack: `sandlot up` and `sandlot join`."""
