from tests.client.conftest import sdk as sdk
