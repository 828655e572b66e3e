"""Scores ten attempts at a task, each in a fork with a running database of its own.

The task is to move 30 from Alice to Bob. Set REDIS_IMAGE to use another image than Docker Hub's.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sandlot import Client, Sandbox

ATTEMPTS = {
    "moves": "decrby alice 30\nincrby bob 30",
    "uses a transaction": "multi\ndecrby alice 30\nincrby bob 30\nexec",
    "adds a negative": "incrby alice -30\nincrby bob 30",
    "sets both": "mset alice 70 bob 50",
    "forgets Alice": "incrby bob 30",
    "forgets Bob": "decrby alice 30",
    "goes backwards": "incrby alice 30\ndecrby bob 30",
    "misspells": "decrby alice 30\nincrby bbo 30",
    "does nothing": "ping",
    "wipes the database": "flushall",
}


def passes(child: Sandbox, attempt: str) -> bool:
    with child:
        child.run("redis-cli -h db", service="agent", stdin=attempt + "\n", timeout_s=120)
        balances = child.run("redis-cli mget alice bob", service="db", check=True)
        return balances.stdout.split() == ["70", "50"]


args = {"REDIS_IMAGE": os.environ.get("REDIS_IMAGE", "")}
template = Client.default().templates.build(
    "bank", Path(__file__).parent, compose="compose.yaml", args=args, memory_mib=1024
)
with Sandbox.create(template) as prepared, ThreadPoolExecutor() as threads:
    results = threads.map(passes, prepared.fork(len(ATTEMPTS)), ATTEMPTS.values())
    for name, result in zip(ATTEMPTS, results, strict=True):
        print(f"{name}: {'passed' if result else 'failed'}")
