"""Picks the guest's kernel modules out of Debian's package.

They all travel in the initramfs. So they are part of the guest's memory, as its kernel is, and the
two cannot be parted by a snapshot, a move to another worker or an upgrade. Clones share that
memory, but it is why the modules are compressed and why most of Debian's are left out.
"""

import fnmatch
import lzma
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from sandlot_worker.microvm.guest_image.tools import ImageBuildError, run

_FOLDER = "lib/modules"
_AT_BOOT = ("virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon")
# Patterns of modules' names. What a module depends on comes with it.
_ON_DEMAND = (
    # File systems and block devices.
    *("overlay", "fuse", "binfmt_misc", "loop", "squashfs", "erofs", "isofs"),
    *("vfat", "nls_ascii", "nls_cp437", "nls_utf8"),
    # Network devices, and what `ss` and Docker ask through netlink.
    *("bridge", "br_netfilter", "veth", "tun", "dummy", "macvlan", "ipvlan", "vxlan", "8021q"),
    *("wireguard", "ifb", "xfrm_user", "inet_diag", "tcp_diag", "udp_diag", "raw_diag"),
    *("unix_diag", "netlink_diag", "af_packet_diag"),
    # Traffic control.
    *("sch_netem", "sch_tbf", "sch_htb", "sch_prio", "sch_sfq", "sch_fq", "sch_ingress"),
    *("cls_u32", "cls_bpf", "cls_fw", "cls_matchall", "act_mirred", "act_police", "tcp_bbr"),
    # nftables, iptables and ipset.
    *("nf_tables", "nf_conntrack_netlink", "nf_log_syslog", "nfnetlink_log", "nfnetlink_queue"),
    *("nft_chain_nat", "nft_compat", "nft_ct", "nft_fib_*", "nft_limit", "nft_log", "nft_masq"),
    *("nft_nat", "nft_numgen", "nft_hash", "nft_objref", "nft_quota", "nft_redir", "nft_reject_i*"),
    *("iptable_*", "ip6table_*", "ipt_REJECT", "ip6t_REJECT", "ipt_rpfilter", "ip6t_rt"),
    *("xt_addrtype", "xt_bpf", "xt_cgroup", "xt_CHECKSUM", "xt_comment", "xt_connlimit"),
    *("xt_connmark", "xt_conntrack", "xt_CT", "xt_hashlimit", "xt_hl", "xt_iprange", "xt_ipvs"),
    *("xt_length", "xt_limit", "xt_LOG", "xt_mac", "xt_mark", "xt_MASQUERADE", "xt_multiport"),
    *("xt_nat", "xt_nfacct", "xt_NFLOG", "xt_NFQUEUE", "xt_owner", "xt_physdev", "xt_pkttype"),
    *("xt_recent", "xt_REDIRECT", "xt_set", "xt_socket", "xt_state", "xt_statistic", "xt_TCPMSS"),
    *("xt_tcpudp", "xt_TPROXY", "xt_u32"),
    *("ip_set_hash_ip", "ip_set_hash_ipport*", "ip_set_hash_net", "ip_set_bitmap_port"),
    *("ip_vs", "ip_vs_rr", "ip_vs_wrr", "ip_vs_sh"),
)
# xz is the format that every distribution's modprobe reads. BusyBox's checks only CRC32.
_XZ = ({"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 1024**2},)

RECIPE = repr((1, _AT_BOOT, _ON_DEMAND, _XZ))


def pack_modules(tree: Path, target: Path, launcher: Sequence[str]) -> None:
    """Moves the modules from the unpacked `tree` to `target`, at their paths in the initramfs."""
    (release,) = (tree / _FOLDER).iterdir()
    (target / "modules").mkdir(parents=True)
    for position, module in enumerate(_with_dependencies(release, _AT_BOOT)):
        shutil.copyfile(module, target / "modules" / f"{position:02}-{module.name}")
    for module in _with_dependencies(release, _ON_DEMAND):
        packed = lzma.compress(module.read_bytes(), check=lzma.CHECK_CRC32, filters=_XZ)
        (release / f"{module.name}.xz").write_bytes(packed)
    shutil.rmtree(release / "kernel")
    run([*launcher, "chroot", tree, "/sbin/depmod", release.name])
    # Only a build of further modules would read these.
    for name in ("modules.order", "modules.symbols", "modules.symbols.bin"):
        (release / name).unlink()
    (target / _FOLDER).parent.mkdir()
    (tree / _FOLDER).rename(target / _FOLDER)


def _with_dependencies(release: Path, patterns: Iterable[str]) -> list[Path]:
    """The modules that match and those that they need, in an order in which they load."""
    available = {_name(path): path for path in sorted(release.rglob("*.ko"))}
    builtin = {_name(Path(line)) for line in (release / "modules.builtin").read_text().split()}
    ordered: list[Path] = []

    def add(pattern: str) -> None:
        names = fnmatch.filter([*available, *builtin], pattern)
        if not names:
            raise ImageBuildError(f"the guest's kernel has no module {pattern}")
        for path in (available[name] for name in names if name not in builtin):
            if path not in ordered:
                for dependency in _dependencies(path):
                    add(dependency.replace("-", "_"))
                ordered.append(path)

    for pattern in patterns:
        add(pattern)
    return ordered


def _name(module: Path) -> str:
    return module.stem.replace("-", "_")


def _dependencies(module: Path) -> list[str]:
    """Read from the module itself: only installing the package would write modules.dep."""
    names = module.read_bytes().partition(b"\0depends=")[2].partition(b"\0")[0]
    return [name for name in names.decode().split(",") if name]
