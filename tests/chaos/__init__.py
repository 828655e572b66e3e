"""`make chaos`: a fleet of real VMs under seeded faults, and a checker of the outcome."""
