"""A volume's stream: its versions, and the lease that lets one writer at a time add to them."""
