apiVersion: v2
name: gpulb
description: One endpoint in front of one supervised model server per GPU, with a pod on each node
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
