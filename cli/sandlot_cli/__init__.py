"""The sandlot command."""
