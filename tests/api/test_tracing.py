from tests.api_fixtures import WAIT, Api, succeeded
from tests.collector import collector
from tests.stack_fixtures import running_stack
from tests.stacks import eventually

TRACE_ID, CALLER_SPAN_ID = "ab" * 16, "cd" * 8


def test_one_trace_follows_a_create_from_http_to_the_vm_and_back(servers, monkeypatch):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "500")

    def ancestry(name):
        spans = {e.span_id.hex(): e for e in collected.spans if e.trace_id.hex() == TRACE_ID}
        chain = [span for span in spans.values() if span.name == name][:1]
        while chain and (parent := spans.get(chain[0].parent_span_id.hex())):
            chain.insert(0, parent)
        assert chain and chain[0].parent_span_id.hex() == CALLER_SPAN_ID
        return [span.name for span in chain]

    with (
        collector() as collected,
        running_stack(servers, otlp_endpoint=collected.url) as stack,
        Api(stack) as api,
    ):
        header = {"traceparent": f"00-{TRACE_ID}-{CALLER_SPAN_ID}-01"}
        operation = succeeded(api.begin_create(header, WAIT))
        way_down = ["api.create_sandbox", "scheduler.order", "worker.running"]
        assert eventually(ancestry)("vm.launch") == [*way_down, "vm.launch"]
        assert eventually(ancestry)("scheduler.record") == [*way_down, "scheduler.record"]
        assert ancestry("scheduler.place") == ["api.create_sandbox", "scheduler.place"]
        for service in ("api", "scheduler", "worker"):
            assert operation["id"] in (stack.data_dir / "logs" / f"{service}.log").read_text()

        @eventually
        def metrics_came_too():
            assert {"sandlot.operation.duration", "sandlot.outbox.lag"} <= collected.metrics

        metrics_came_too()
