"""What the clients saw."""

from dataclasses import dataclass, field


@dataclass
class Observations:
    operations: set = field(default_factory=set)
    """The ids of the accepted operations."""
    canceled: set = field(default_factory=set)
    """The ids of the operations whose cancel was acknowledged."""
    writes: list = field(default_factory=list)
    """Sandbox, path, and when it was acknowledged."""
    reads: list = field(default_factory=list)
    """Sandbox, the paths that held what was written, and when it began and ended."""
    parents: dict = field(default_factory=dict)
    """For a sandbox that was forked or built from another: that one, and the request's time."""
    boots: list = field(default_factory=list)
    """Sandbox, and when it ran again from its disk alone."""
    errors: list = field(default_factory=list)
    streams: list = field(default_factory=list)
    """For each subscriber to a region: that region, and the ids of the events that it got."""
    followed: dict = field(default_factory=dict)
    """For a sandbox that moves, the ids of the events that its own subscriber got."""
    served: list = field(default_factory=list)
    """Sandbox, the address of the host that ran a command, and when that began and ended."""
    revocations: dict = field(default_factory=dict)
    """For a key: the region that acknowledged its revocation, and when."""
    key_uses: list = field(default_factory=list)
    """Key, region, whether it was accepted, and when the call began and ended."""
    volume_writes: list = field(default_factory=list)
    """Writer, path, and when it was acknowledged."""
    commits: list = field(default_factory=list)
    """Volume, writer, and when an operation began and ended that commits, and has succeeded."""
    volume_reads: list = field(default_factory=list)
    """Volume, the paths that held what was written, and a time before the reader's version."""
