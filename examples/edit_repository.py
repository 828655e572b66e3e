"""An agent mends a repository, and its sandbox costs nothing while it thinks."""

from sandlot import Sandbox

TEST = """\
import unittest
from prices import total

class Total(unittest.TestCase):
    def test_adds(self):
        self.assertEqual(total([2, 3]), 5)
"""
COMMIT = "git add -A && git -c user.name=agent -c user.email=agent@example.com commit -qm"
RUN_TESTS = "python3 -B -m unittest"

with Sandbox.create() as box:
    box.files.write("shop/prices.py", "def total(prices):\n    return max(prices)\n")
    box.files.write("shop/test_prices.py", TEST)
    box.run(f"git init -q && {COMMIT} 'Add prices'", cwd="shop", check=True)
    print("before:", box.run(RUN_TESTS, cwd="shop").stderr.splitlines()[-1])

    box.suspend()
    print("meanwhile:", box.info().state)

    source = box.files.read_text("shop/prices.py")  # This call wakes it.
    box.files.write("shop/prices.py", source.replace("max(", "sum("))
    print("after:", box.run(RUN_TESTS, cwd="shop").stderr.splitlines()[-1])
    print(box.run(f"{COMMIT} 'Add them up' && git log --format=%s", cwd="shop").stdout, end="")
