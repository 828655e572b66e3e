"""The virtual machine monitors (VMMs), Firecracker and QEMU, behind one interface."""
