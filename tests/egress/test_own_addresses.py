from ipaddress import IPv4Address

import pytest

from sandlot_shared.domain.egress import addresses
from sandlot_shared.domain.egress.rules import Rules
from sandlot_shared.protocol.wire import NetworkPolicy
from sandlot_shared.runtime.settings import EgressSettings, SettingsError
from sandlot_worker.egress.gateway.routing import Denied
from sandlot_worker.egress.gateway.upstream import Upstream
from sandlot_worker.microvm.host.programs import run_program
from tests.egress.internet import no_route_out


def test_an_address_that_the_host_takes_later_is_out_of_reach_from_then_on(monkeypatch):
    # So that a documentation address can stand for a public one.
    monkeypatch.setattr(addresses, "_NOT_PUBLIC", {})
    upstream, rules = Upstream(EgressSettings()), Rules(NetworkPolicy("public"), {})
    found = [IPv4Address("192.0.2.2")]
    with no_route_out():
        run_program("ip", "link", "add", "near", "up", "type", "veth", "peer", "name", "far")
        run_program("ip", "address", "add", "192.0.2.1/24", "dev", "near")
        assert upstream.reachable(rules, "a.test", found, 443) == found
        run_program("ip", "address", "add", "192.0.2.2/24", "dev", "near")
        with pytest.raises(Denied, match="own address"):
            upstream.reachable(rules, "a.test", found, 443)


@pytest.mark.parametrize(
    "wrong",
    [{"egress_dns": "dns.test"}, {"egress_ca_file": "/none"}, {"egress_private_cidrs": "a"}],
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(SettingsError, match=f"SANDLOT_{next(iter(wrong)).upper()}"):
        Upstream(EgressSettings(**wrong))
