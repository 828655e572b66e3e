"""The x86 CPU features that this host's KVM offers to guests.

The flags in /proc/cpuinfo are a different set. They include features that KVM hides, and flags that
Linux invents for its own workarounds.
"""

import fcntl
import struct
from pathlib import Path

_KVM_GET_SUPPORTED_CPUID = 0xC008AE05
_MAX_ENTRIES = 256
_HEADER = struct.Struct("I4x")
# The leaf, the subleaf, flags, and the four registers.
_ENTRY = struct.Struct("II4x4I12x")
_REGISTERS = ("eax", "ebx", "ecx", "edx")

# For each register whose bits are features, their names from bit 0 up. A dash is a bit without one.
# Snapshots store the names, so no bit's name may change, not even from a dash.
_NAMES = {
    (1, 0, "edx"): """fpu vme de pse tsc msr pae mce cx8 apic - sep mtrr pge mca cmov
        pat pse36 pn clflush - dts acpi mmx fxsr sse sse2 ss ht tm ia64 pbe""",
    (1, 0, "ecx"): """sse3 pclmulqdq dtes64 monitor ds_cpl vmx smx est tm2 ssse3 cid sdbg fma cx16
        xtpr pdcm - pcid dca sse4_1 sse4_2 x2apic movbe popcnt tsc_deadline_timer aes xsave
        osxsave avx f16c rdrand hypervisor""",
    (7, 0, "ebx"): """fsgsbase tsc_adjust sgx bmi1 hle avx2 - smep bmi2 erms invpcid rtm cqm - mpx
        rdt_a avx512f avx512dq rdseed adx smap avx512ifma - clflushopt clwb intel_pt avx512pf
        avx512er avx512cd sha_ni avx512bw avx512vl""",
    (7, 0, "ecx"): """- avx512vbmi umip pku ospke waitpkg avx512_vbmi2 shstk gfni vaes vpclmulqdq
        avx512_vnni avx512_bitalg tme avx512_vpopcntdq - la57 - - - - - rdpid - bus_lock_detect
        cldemote - movdiri movdir64b enqcmd sgx_lc pks""",
    (7, 0, "edx"): """- - avx512_4vnniw avx512_4fmaps fsrm uintr - - avx512_vp2intersect srbds_ctrl
        md_clear rtm_always_abort - tsx_force_abort serialize hybrid_cpu tsxldtrk - pconfig
        arch_lbr ibt - amx_bf16 avx512_fp16 amx_tile amx_int8 spec_ctrl intel_stibp flush_l1d
        arch_capabilities core_capabilities spec_ctrl_ssbd""",
    (7, 1, "eax"): "sha512 sm3 sm4 - avx_vnni avx512_bf16 lass cmpccxadd - - fzrm fsrs fsrc",
    (7, 1, "edx"): "- - - - avx_vnni_int8 avx_ne_convert - - amx_complex - avx_vnni_int16",
    (7, 2, "edx"): "intel_psfd ipred_ctrl rrsba_ctrl ddpd_u bhi_ctrl mcdt_no",
    (0xD, 0, "eax"): """xsave_x87 xsave_sse xsave_avx xsave_bndregs xsave_bndcsr xsave_opmask
        xsave_zmm_hi256 xsave_hi16_zmm - xsave_pkru - - - - - - - xsave_tilecfg xsave_tiledata""",
    (0xD, 1, "eax"): "xsaveopt xsavec xgetbv1 xsaves xfd",
    (0x4000_0001, 0, "eax"): """kvm_clock kvm_nop_io_delay kvm_mmu_op kvm_clock2 kvm_async_pf
        kvm_steal_time kvm_pv_eoi kvm_pv_unhalt - kvm_pv_tlb_flush kvm_async_pf_vmexit
        kvm_pv_send_ipi kvm_poll_control kvm_pv_sched_yield kvm_async_pf_int""",
    (0x8000_0001, 0, "ecx"): """lahf_lm cmp_legacy svm extapic cr8_legacy abm sse4a misalignsse
        3dnowprefetch osvw ibs xop skinit wdt - lwp fma4 tce - nodeid_msr - tbm topoext
        perfctr_core""",
    (0x8000_0001, 0, "edx"): """- - - - - - - - - - - syscall - - - - - - - - nx - mmxext - -
        fxsr_opt pdpe1gb rdtscp - lm 3dnowext 3dnow""",
    (0x8000_0007, 0, "edx"): "- - - - - - - - invariant_tsc",
    (0x8000_0008, 0, "ebx"): """clzero irperf xsaveerptr - rdpru - - - - wbnoinvd - - amd_ibpb -
        amd_ibrs amd_stibp - amd_stibp_always_on - - - - - - amd_ssbd virt_ssbd amd_ssb_no -
        amd_psfd""",
    (0x8000_0021, 0, "eax"): "no_nested_data_bp - lfence_rdtsc - - - null_sel_clr_base - autoibrs",
}


def supported_features() -> set[str]:
    """Raises `OSError` without access to KVM."""
    table = bytearray(_HEADER.pack(_MAX_ENTRIES) + bytes(_MAX_ENTRIES * _ENTRY.size))
    with Path("/dev/kvm").open("rb", buffering=0) as kvm:
        fcntl.ioctl(kvm, _KVM_GET_SUPPORTED_CPUID, table)
    (count,) = _HEADER.unpack_from(table)
    entries = _ENTRY.iter_unpack(table[_HEADER.size :][: count * _ENTRY.size])
    return {
        name
        for leaf, subleaf, *values in entries
        for register, value in zip(_REGISTERS, values, strict=True)
        for name in feature_names(leaf, subleaf, register, value)
    }


def feature_names(leaf: int, subleaf: int, register: str, value: int) -> list[str]:
    """Empty for a register that holds something else, such as a cache's size."""
    if (leaf, subleaf, register) not in _NAMES:
        return []
    names = dict(enumerate(_NAMES[leaf, subleaf, register].split()))
    return [
        f"{leaf:x}.{subleaf}.{register}.{bit}" if names.get(bit, "-") == "-" else names[bit]
        for bit in range(32)
        if value >> bit & 1
    ]
