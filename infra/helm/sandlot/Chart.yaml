apiVersion: v2
name: sandlot
description: Self-hosted microVM sandboxes for AI agents
version: 0.1.0
appVersion: 0.1.0
# From then on, a pod's token names its node.
kubeVersion: ">=1.30.0-0"
