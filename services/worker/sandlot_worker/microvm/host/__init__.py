"""What a VM needs of the Linux host: a volume, a cgroup, a network namespace and a uid."""
