# The least that each use of the sirtaki command needs, in one namespace. A job's own pods need nothing.
#
#   kubectl apply -n NAMESPACE -f k8s/rbac.yaml
#   kubectl create rolebinding NAME -n NAMESPACE --role sirtaki-submitter --user USER

# sirtaki hostfile
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sirtaki-hostfile
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
# sirtaki run --job. It can run commands in every pod of the namespace; resourceNames would narrow that.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sirtaki-launcher
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
# sirtaki submit, status, logs and delete. A job owns its Service and its Secret, which go when it goes.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sirtaki-submitter
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, delete]}
  - {apiGroups: [batch], resources: [jobs/finalizers], verbs: [update]}
  - {apiGroups: [kubeflow.org], resources: [mpijobs], verbs: [create, get, list, delete]}
  - {apiGroups: [""], resources: [services, secrets], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
