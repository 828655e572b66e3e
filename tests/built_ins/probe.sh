# Prints what a program can notice of its surroundings, as lines of `name: value`.
busybox mkdir /tmp/bin && busybox --install -s /tmp/bin
given_path=$PATH
PATH=/tmp/bin
say() { name=$1; shift; echo "$name:" $("$@" 2>&1 || echo failed); }
works() { "$@" > /dev/null 2>&1 && echo yes || echo no; }

# Both have variables that point at the gateway's root, in their own ways.
tr '\0' '\n' < /proc/$$/environ | grep -vE '=/.*(\.crt$|sandlot-trust)' |
    sed "s/^/variable /; s/=/: /; s/$(hostname)/NAME/"
say "login PATH" env PATH="$given_path" sh -lc 'echo $PATH'
say id id
say folder pwd
say umask umask
say stdin readlink /proc/$$/fd/0
say descriptors ls /proc/self/fd
say niceness awk '{print $19, $41}' /proc/self/stat
say oom_score_adj cat /proc/self/oom_score_adj
say "file capability" /opt/grep CapEff /proc/self/status
grep -E '^(SigBlk|Cap|NoNewPrivs|Seccomp:)' /proc/self/status | tr -d '\t' | sed 's/:/: /'
say "ignored signals" awk '/^SigIgn/ {print substr($2, 10)}' /proc/self/status
sed -E '1d; s/^Max ([a-z]+( [a-z]+)*) +([^ ]+) +([^ ]+).*/limit \1: \3 \4/' /proc/self/limits

for path in / /tmp /run /run/db /run/db/settings /run/web.pid /var/run/db /opt/setuid /work \
    /etc/hosts /etc/hostname /etc/resolv.conf /etc/mtab /.dockerenv /proc /sys /dev /dev/null \
    /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx /dev/pts /dev/shm /dev/mqueue \
    /dev/fd /dev/stdin /dev/fuse /dev/net/tun; do
    say "file $path" stat -L -c '%A %u:%g' $path
done
for path in /run /tmp /dev/shm; do
    say "$path is on the root disk" works test $(stat -c %d $path) = $(stat -c %d /)
done
say "size of /dev/shm" stat -f -c %b /dev/shm
say "writes to /dev/stdout" sh -c 'echo yes > /dev/stdout'
say "process 1 is the command" works test $$ = 1

own_address=$(ip -4 -o address show eth0 | sed 's/.*inet //; s/\/.*//')
say "hostname is eth0's address" works test "$(hostname -i)" = "$own_address"
say "/etc/hostname is the hostname" works test "$(cat /etc/hostname)" = "$(hostname)"
say "/etc/hosts" grep -v "$own_address" /etc/hosts
say "has a name server" works grep ^nameserver /etc/resolv.conf
say "binds port 80" works httpd -p 80 -h /run/db
say "reaches port 80" works wget -O- "http://$(hostname)/settings"
say "loopback addresses" sh -c "ip -o address show lo | awk '{print \$4}'"
say mtu cat /sys/class/net/eth0/mtu
for name in ipv4/ip_unprivileged_port_start ipv4/ping_group_range ipv4/ip_local_port_range \
    core/somaxconn ipv6/conf/eth0/disable_ipv6; do
    say "sysctl $name" cat /proc/sys/net/$name
done
