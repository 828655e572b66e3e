"""A volume's files, and a sandbox that mounts it."""

from e2b import NotFoundException, Sandbox, Volume
from e2b.exceptions import VolumeException
from support import raises

volume = Volume.create("e2b-data")
assert volume.name in [each.name for each in Volume.list()]
written = volume.write_file("/in/a.txt", "from outside", uid=1000, gid=1234, mode=0o640)
assert (written.path, written.size, written.gid, written.mode) == ("/in/a.txt", 12, 1234, 0o640)
with raises(VolumeException, "exists"):
    volume.write_file("/in/a.txt", "lost", force=False)

other = Volume.create("e2b-other")
with raises(Exception, "401"):
    Volume(volume.volume_id, volume.name, other.token).read_file("/in/a.txt")

box = Sandbox.create(volume_mounts={"/data": volume})
assert box.get_info().volume_mounts == [{"name": "e2b-data", "path": "/data"}]
assert box.commands.run("cat /data/in/a.txt; echo inside > /data/b").stdout == "from outside"
with raises(Exception, "has a writer"):
    Sandbox.create(volume_mounts={"/data": "e2b-data"})
assert Volume.connect(volume.volume_id).read_file("/b") == "inside\n"
volume.remove("/in")
assert [each.name for each in volume.list("/")] == ["b"]
with raises(NotFoundException):
    volume.get_info("/in")
box.kill()
assert Volume.destroy(volume.volume_id) and Volume.destroy(other.volume_id)
assert not Volume.destroy(volume.volume_id)
