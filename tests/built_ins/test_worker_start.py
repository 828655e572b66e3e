import pytest

from tests.api_fixtures import WAIT, Api, succeeded
from tests.egress.internet import no_route_out
from tests.stack_fixtures import running_stack
from tests.stacks import eventually


@pytest.mark.soak_only
def test_a_worker_prepares_docker_as_it_starts_and_dockerd_takes_new_settings():
    with no_route_out(), running_stack(prepare_templates="docker") as stack, Api(stack) as api:

        @eventually
        def saved():
            assert len(list(stack.data_dir.glob("worker/volume/bases/*"))) == 2

        saved()
        created = succeeded(api.begin_create(params=WAIT, template="docker"))
        box = created["sandbox_id"]
        assert created["result"]["source"] == "base_snapshot"
        assert api.history(sandbox_id=box, type="build.output") == []

        script = """
            echo '{"labels": ["changed=yes"]}' | sudo tee /etc/docker/daemon.json
            sudo pkill dockerd
            until docker info -f {{.Labels}} 2> /dev/null | grep -q changed; do sleep 1; done
        """
        api.output(box, script)
