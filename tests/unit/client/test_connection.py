import inspect
import json
import pickle
import socket

import pytest

import sandlot
from sandlot import ConfigurationError, ConnectionFailedError
from sandlot.connection import Connection, find_connection, local_stack_file
from sandlot.errors import api_error

LOCAL = "http://127.0.0.1:7000"
OTHER = "https://sandlot.example"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("SANDLOT_URL", raising=False)
    monkeypatch.delenv("SANDLOT_API_KEY", raising=False)
    local_stack_file().parent.mkdir()


@pytest.fixture
def local_stack():
    settings = {"version": 1, "url": LOCAL, "api_key": "local-key", "data_dir": "/data"}
    local_stack_file().write_text(json.dumps(settings))


def test_without_settings_the_error_says_how_to_start():
    with pytest.raises(ConfigurationError, match="sandlot up"):
        find_connection()


def test_arguments_beat_the_environment_which_beats_the_file(local_stack, monkeypatch):
    assert find_connection() == Connection(LOCAL, "local-key")
    monkeypatch.setenv("SANDLOT_URL", OTHER + "/")
    monkeypatch.setenv("SANDLOT_API_KEY", "env-key\n")
    assert find_connection() == Connection(OTHER, "env-key")
    assert find_connection(LOCAL, "given") == Connection(LOCAL, "given")


def test_a_stored_key_goes_to_its_own_address_only(local_stack, monkeypatch):
    assert find_connection(LOCAL + "/").api_key == "local-key"
    monkeypatch.setenv("SANDLOT_URL", OTHER)
    with pytest.raises(ConfigurationError, match="no API key"):
        find_connection()
    monkeypatch.setenv("SANDLOT_API_KEY", "env-key")
    with pytest.raises(ConfigurationError, match="no API key"):
        find_connection("https://third.example")


def test_a_damaged_file_is_named():
    local_stack_file().write_text("{")
    with pytest.raises(ConfigurationError, match=r"local\.json"):
        find_connection()


@pytest.mark.parametrize("url", ["localhost:7000", "ftp://host", "http://", "http://host:port"])
def test_a_bad_address_is_refused(url):
    with pytest.raises(ConfigurationError, match="not an address"):
        find_connection(url, "key")


def test_the_default_client_is_shared_until_the_settings_change(local_stack, monkeypatch):
    first = sandlot.Client.default()
    assert sandlot.Client.default() is first
    monkeypatch.setenv("SANDLOT_API_KEY", "rotated")
    assert sandlot.Client.default() is not first


def test_a_closed_port_ends_in_an_error_that_names_it(sdk):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with (
            sdk.Client(url, "key", retry_s=0.1) as client,
            pytest.raises(ConnectionFailedError, match=url),
        ):
            sdk.Sandbox.create(client=client)


def test_errors_cross_process_boundaries():
    error = pickle.loads(pickle.dumps(api_error("gone", "not_found", 404)))
    assert type(error) is sandlot.NotFoundError
    assert (str(error), error.code, error.status) == ("gone", "not_found", 404)


@pytest.mark.parametrize("name", ["Client", "Sandbox", "Command", "OutputStream", "Files"])
def test_both_flavors_have_the_same_methods_and_parameters(name):
    def surface(kind):
        return {
            method: [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
            for method, f in inspect.getmembers(kind, inspect.isroutine)
            if not method.startswith("_")
        }

    assert surface(getattr(sandlot, name)) == surface(getattr(sandlot, f"Async{name}"))


def test_several_addresses_keep_their_order_and_get_only_their_own_key(monkeypatch):
    monkeypatch.setenv("SANDLOT_URL", f"{OTHER}/, {LOCAL},{OTHER},")
    monkeypatch.setenv("SANDLOT_API_KEY", "env-key")
    assert find_connection().urls == (OTHER, LOCAL)
    assert find_connection([LOCAL]).api_key == "env-key"
    with pytest.raises(ConfigurationError, match="no API key"):
        find_connection([OTHER, "https://third.example"])
    for bad in [], ",", f"{OTHER},us":
        with pytest.raises(ConfigurationError, match="not an address"):
            find_connection(bad, "key")
