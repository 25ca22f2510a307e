apiVersion: v2
name: prefill-router
description: An HTTP router for vLLM and SGLang fleets that serve long, many-turn agent traffic
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
