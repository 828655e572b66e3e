"""The sandboxes on this worker: carrying out their orders, and serving calls into them."""
