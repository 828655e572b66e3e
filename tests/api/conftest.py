from tests.stack_fixtures import stack as stack
