from tests.cli.conftest import offline as offline
