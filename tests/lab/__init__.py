"""The KVM lab runs tests on KVM: the host's own, or that of an emulated VM, the outer guest."""
