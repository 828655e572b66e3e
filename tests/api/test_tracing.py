import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.api_fixtures import WAIT, Api, succeeded
from tests.stack_fixtures import eventually, running_stack

TRACE_ID, CALLER_SPAN_ID = "ab" * 16, "cd" * 8


@pytest.fixture
def collector():
    spans, metrics = {}, set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/metrics":
                (resource,) = ExportMetricsServiceRequest.FromString(body).resource_metrics
                metrics.update(e.name for scope in resource.scope_metrics for e in scope.metrics)
                body = b""
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                for scope in resource.scope_spans:
                    ours = (span for span in scope.spans if span.trace_id.hex() == TRACE_ID)
                    spans.update({span.span_id.hex(): span for span in ours})
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", spans, metrics
        server.shutdown()


def test_one_trace_follows_a_create_from_http_to_the_vm_and_back(servers, collector, monkeypatch):
    endpoint, spans, metrics = collector
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "500")

    def ancestry(name):
        chain = [span for span in spans.values() if span.name == name][:1]
        while chain and (parent := spans.get(chain[0].parent_span_id.hex())):
            chain.insert(0, parent)
        assert chain and chain[0].parent_span_id.hex() == CALLER_SPAN_ID
        return [span.name for span in chain]

    with running_stack(servers, otlp_endpoint=endpoint) as stack, Api(stack) as api:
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
            assert {"sandlot.operation.duration", "sandlot.outbox.lag"} <= metrics

        metrics_came_too()
