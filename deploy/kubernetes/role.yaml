# All that `hvd-debug snapshot --job NAME` needs. Bind it to the people who debug, never to the
# job: pods/exec runs any command in any pod of the namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hvd-debug
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create]
