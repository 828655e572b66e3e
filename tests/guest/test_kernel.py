"""The kernel's modules, and what container runtimes need of the guest."""

from sandlot_worker.microvm.guest_image import ensure_guest_image, runtime

LOADED = "cut -d' ' -f1 /proc/modules"
# Asks nftables for its generation, as `nft` and `iptables` do first.
ASK_NFTABLES = """python3 -SIc '
import socket, struct
link = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)
link.send(struct.pack("IHHII4x", 20, 10 << 8 | 16, 1, 0, 0))
assert struct.unpack_from("4xH", link.recv(4096)) == (10 << 8 | 15,)'"""


async def test_modules_load_on_demand_without_a_modprobe_on_the_disk(own_guest):
    assert await own_guest.sh("! type modprobe 2> /dev/null && echo none") == "none"
    before = (await own_guest.sh(LOADED)).split()
    assert all(name.startswith("virtio") or name.endswith("failover") for name in before)
    await own_guest.sh(": < /dev/fuse && : < /dev/net/tun")
    await own_guest.sh(ASK_NFTABLES, user="root")
    script = """set -e; cd /mnt; mkdir lower upper work merged disk
        echo below > lower/file
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged
        truncate -s 2M image; mkfs.ext2 -q image; mount -o loop image disk
        ip link add br0 type bridge; ip link add near master br0 type veth peer name far
        cat merged/file; ls disk"""
    assert await own_guest.sh(script, user="root") == "below\nlost+found"
    wanted = {"fuse", "tun", "nf_tables", "overlay", "loop", "bridge", "veth"}
    assert wanted <= set((await own_guest.sh(LOADED)).split())


async def test_everyday_programs_ask_for_no_module(own_guest):
    """Each request runs modprobe. With `audit=0`, sudo would make eight and take thrice as long."""
    script = """set -e; mount -t tracefs tracefs /sys/kernel/tracing; cd /sys/kernel/tracing
        echo 1 > events/module/module_request/enable
        su user -c 'sudo getent hosts localhost; ip address' > /dev/null
        : < /dev/fuse; grep -o 'module_request: [^ ]*' trace"""
    assert await own_guest.sh(script, user="root") == "module_request: char-major-10-229"


async def test_an_images_own_modprobe_loads_every_module(own_guest, host_settings):
    kmod = ensure_guest_image(host_settings).kernel.parent / runtime.TREE / "bin/kmod"
    await own_guest.write("/sbin/modprobe", kmod.read_bytes(), user="root", mode=0o755)
    packed = await own_guest.sh("cd /lib/modules/$(uname -r); basename -s .ko.xz *.ko.xz")
    names = packed.replace("-", "_").split()
    # ext4 is built in.
    await own_guest.sh(f"modprobe -a ext4 {' '.join(names)}", user="root")
    assert {"br_netfilter", *names} <= set((await own_guest.sh(LOADED)).split())
    assert await own_guest.sh("cat /proc/sys/kernel/tainted") == "0"


async def test_a_user_can_make_namespaces_and_change_their_root(guest):
    inside = """mount --rbind / /mnt && cd /mnt && pivot_root . mnt && mount -t proc proc /proc &&
        echo $$ $(id -u)"""
    script = 'unshare --map-root-user --mount --pid --net --fork sh -c "$INSIDE"'
    assert await guest.sh(script, env={"INSIDE": inside}) == "1 0"
    assert await guest.sh("findmnt --noheadings --output PROPAGATION /") == "shared"


async def test_a_container_can_have_every_cgroup_controller(own_guest):
    script = """set -e; cd /sys/fs/cgroup
        echo +cpu +cpuset +io +memory +pids > cgroup.subtree_control
        mkdir container; echo $$ > container/cgroup.procs; cat container/cgroup.controllers"""
    assert await own_guest.sh(script, user="root") == "cpuset cpu io memory pids"
    assert await own_guest.sh("echo next") == "next"


async def test_a_user_binds_port_80_and_pings(guest):
    program = """import socket
socket.socket().bind(("", 80))
ping = socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP)
ping.sendto(b"\\x08" + bytes(7) + b"hello", ("127.0.0.1", 0))
print(ping.recv(99)[8:].decode())"""
    assert await guest.sh(None, argv=["python3", "-SIc", program]) == "hello"
