"""What a network policy means. The api checks policies with it, and the gateway enforces them."""
