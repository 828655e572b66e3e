"""What a VM needs of the Linux host: a datastore, a cgroup, a network namespace and a uid."""
