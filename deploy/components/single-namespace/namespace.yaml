# The one namespace that Tiphys manages. To choose another, replace its name throughout this folder.
apiVersion: v1
kind: Namespace
metadata:
  name: tiphys-workflows
  labels:
    # A privileged pod could read the servers' Secret from its node. Few images are fit for `restricted`.
    pod-security.kubernetes.io/enforce: baseline
