"""Runs tests on a true KVM: the host's own, or one inside an emulated outer guest."""
