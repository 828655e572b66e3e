"""The worker's client for the guest agent.

Root in the guest can replace the agent, so nothing that it sends is trusted.
"""

from sandlot_worker.agent.client import AgentClient
from sandlot_worker.agent.connection import AgentDisconnected

__all__ = ["AgentClient", "AgentDisconnected"]
