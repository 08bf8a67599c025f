apiVersion: v2
name: tokenclock
description: Times LLM token streams, as a sidecar or as a proxy before a Service
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
