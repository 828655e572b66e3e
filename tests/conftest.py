pytest_plugins = [
    "tests.api_fixtures",
    "tests.s3_fixtures",
    "tests.server_fixtures",
    "tests.stack_fixtures",
    "tests.vm_fixtures",
]
