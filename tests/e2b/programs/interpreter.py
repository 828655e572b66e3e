import base64

import e2b
from e2b_code_interpreter import Sandbox
from support import raises

DRAW = "import random, numpy; (random.random(), numpy.random.rand())"

box = Sandbox.create(envs={"OF_SANDBOX": "yes"}, timeout=900)
sibling = Sandbox.create()
ours, theirs = (each.run_code(DRAW).text.strip("()").split(",") for each in (box, sibling))
assert not set(ours) & set(theirs), ours
sibling.kill()

first = box.run_code("import sys; x = 20; print('out'); print('err', file=sys.stderr)")
assert ("".join(first.logs.stdout), "".join(first.logs.stderr)) == ("out\n", "err\n")
second = box.run_code("x * 2 + 2")
assert (second.text, second.execution_count) == ("42", first.execution_count + 1)
failed = box.run_code("print('\\u2028'); 1 / 0")
error = failed.error
assert ("".join(failed.logs.stdout), failed.logs.stderr) == ("\u2028\n", [])
assert error.name == "ZeroDivisionError" and "1 / 0" in error.traceback.replace("1/0", "1 / 0")
variables = "import os; os.environ['OF_SANDBOX'] + os.environ.get('OF_CELL', '')"
assert box.run_code(variables, envs={"OF_CELL": "!"}).text == "yes!"
assert box.run_code(variables).text == "yes"
hidden = "import importlib.util as u; [bool(u.find_spec(n)) for n in ('jedi', 'kernel')]"
assert box.run_code(hidden).results[0].json == [True, False]
box.files.write("mine.py", "ANSWER = 7")
assert box.run_code("os.chdir('/tmp'); import mine; mine.ANSWER").text == "7"
assert box.run_code("{'a': [1]}").results[0].json == {"a": [1]}

(table,) = box.run_code("import pandas; pandas.DataFrame({'a': [1, 2], 'b': ['x', None]})").results
assert table.data == {"a": [1, 2], "b": ["x", None]} and "<table" in table.html
(image,) = box.run_code("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()").results
assert base64.b64decode(image.png).startswith(b"\x89PNG")

with raises(e2b.TimeoutException):
    box.run_code("import time; x = 'interrupted'; time.sleep(9999)", timeout=4)
assert box.run_code("x").text == "interrupted"

context = box.create_code_context(cwd="/tmp/work", request_timeout=300)
assert box.run_code("import os; os.getcwd()", context=context).text == "/tmp/work"
assert box.run_code("x", context=context).error.name == "NameError"
assert context.id in [each.id for each in box.list_code_contexts()]
assert box.run_code("os._exit(1)", context=context).error.name == "KernelDied"
box.remove_code_context(context)
with raises(e2b.NotFoundException):
    box.run_code("1", context=context)
with raises(e2b.SandboxException, "language javascript"):
    box.run_code("1", language="javascript")

# A server of the sandbox's own on the interpreter's port comes first, as older templates have one.
sibling = Sandbox.create()
sibling.files.write("site/contexts", '[{"id": "own", "language": "python", "cwd": "/"}]')
sibling.commands.run("python3 -m http.server -d site 49999", background=True, timeout=0)
sibling.commands.run("until ss -Htln sport = :49999 | grep -q .; do sleep 0.2; done", timeout=300)
assert [each.id for each in sibling.list_code_contexts()] == ["own"]
sibling.kill()

box.pause()
assert box.connect().run_code("x").text == "interrupted"
box.kill()
