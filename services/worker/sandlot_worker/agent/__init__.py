"""The host's side of the guest agent. The guest's root can replace the agent: trust nothing."""

from sandlot_worker.agent.client import AgentClient
from sandlot_worker.agent.connection import AgentDisconnected

__all__ = ["AgentClient", "AgentDisconnected"]
