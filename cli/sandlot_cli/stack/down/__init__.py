"""Stopping a stack: `sandlot down` and `sandlot leave`."""
