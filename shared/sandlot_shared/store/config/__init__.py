"""What tenants and operators have configured."""
