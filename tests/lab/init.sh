# Process 1 of the outer guest. The run's own disk is on /mnt.
# ttyS0 is the kernel's log, ttyS1 the tests' output, and ttyS2 takes the outcomes.

set -eu
trap 'echo o > /proc/sysrq-trigger; sleep 60' EXIT

exec < /dev/null > /dev/ttyS1 2>&1
stty -F /dev/ttyS1 -opost
set -a
. /mnt/environment
set +a

mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -p /dev/shm /dev/pts
mount -t tmpfs tmpfs /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs -o mode=755 tmpfs /run
ln -s /proc/self/fd /dev/fd
ip link set lo up

# There is no udev to load these when their devices are opened.
modprobe -a kvm-amd tun loop btrfs
chmod 666 /dev/net/tun

# Data folders can reflink here, so they need no loop device.
mount -t btrfs -o noatime,nodatasum /dev/vdd /tmp
chmod 1777 /tmp
mount --bind /tmp /var/tmp

# The checkout has the path that it has on the host, which the venv and tracebacks name.
mkdir -p "$LAB_CHECKOUT"
mount --bind /mnt/checkout "$LAB_CHECKOUT"
mkdir -p "$LAB_VENV" "$SANDLOT_CACHE_DIR"
mount -o noatime /dev/vdb "$LAB_VENV"
mount -o noatime /dev/vdc "$SANDLOT_CACHE_DIR"

cd "$LAB_CHECKOUT"
"$LAB_VENV/bin/python" -m tests.lab.suites /mnt/plan.json /dev/ttyS2
