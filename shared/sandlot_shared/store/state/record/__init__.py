"""The record: each command of a sandbox with `record`, encrypted with its tenant's data key.

The api opens a command's entry when it claims the command. The worker's reports then add to the
entry, until one closes it.
"""
