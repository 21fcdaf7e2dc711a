apiVersion: v2
name: tiphys
description: A sharded controller that runs Argo Workflows manifests unchanged.
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [argo, workflows, batch]
annotations:
  artifacthub.io/license: Apache-2.0
