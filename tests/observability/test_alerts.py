"""The alert rules, in a real Prometheus that scrapes made-up readings."""

import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
import yaml

from sandlot_cli.stack.host.ports import free_port
from scripts.tools import ensure_tool
from tests.stacks import eventually
from tests.support import DIRECT, FRUGAL_GO

ALERTS = Path(__file__).parents[2] / "infra" / "prometheus" / "alerts.yaml"
# Each series, with a reading at which all is well and one that means trouble.
READINGS = {
    "workers_live": (1, 0),
    "outbox_lag_seconds": (1, 60),
    "worker_disk_free_bytes": (900, 100),
    "worker_disk_total_bytes": (1000, 1000),
    "worker_memory_available_bytes": (900, 100),
    "worker_memory_total_bytes": (1000, 1000),
    "worker_pressure": (0, 1),
    "worker_store_up": (1, 0),
    "checkpoint_age_seconds": (900, 2000),
    'webhook_lag_seconds{state="active"}': (1, 400),
    'webhook_lag_seconds{state="failing"}': (9000, 9000),
    'operation_failures_total{fault="platform"}': (7, 50),
    "backup_age_seconds": (86400, 50 * 86400),
    "queue_depth": (0, 3),
}


@pytest.fixture
def exposed():
    """The port, and the readings that it serves."""
    readings = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            lines = [f"sandlot_{name} {value}\n" for name, value in dict(readings).items()]
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(lines).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_port, readings
        server.shutdown()


@pytest.fixture
def prometheus(exposed, tmp_path):
    targets = [{"targets": [f"127.0.0.1:{exposed[0]}"]}]
    configuration = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "sandlot", "static_configs": targets}],
    }
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(configuration))
    address = f"127.0.0.1:{free_port()}"
    argv = [ensure_tool("prometheus"), f"--web.listen-address={address}"]
    with subprocess.Popen(argv, cwd=tmp_path, env=FRUGAL_GO) as process:
        yield f"http://{address}/api/v1"
        process.kill()


def test_each_alert_is_raised_by_its_trouble_and_not_without(exposed, prometheus):
    @eventually
    def raises(expected):
        answer = httpx.get(f"{prometheus}/alerts", **DIRECT)
        assert answer.is_success
        assert {each["labels"]["alertname"] for each in answer.json()["data"]["alerts"]} == expected

    _, readings = exposed
    every = {rule["alert"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
    raises({"SandlotMetricsAbsent"})
    readings |= {name: well for name, (well, _) in READINGS.items()}
    raises(set())
    time.sleep(2)  # The rules over a range need two samples.
    raises(set())
    readings |= {name: trouble for name, (_, trouble) in READINGS.items()}
    raises(every - {"SandlotMetricsAbsent"})
