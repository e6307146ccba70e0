apiVersion: v2
name: miser
description: A miser gateway in front of a pool of miser workers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
