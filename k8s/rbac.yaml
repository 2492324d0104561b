# The least that each use of the sirtaki command needs, in one namespace. A job's workers need nothing.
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
# sirtaki submit, status, logs, scale and delete. A job owns all else that is made for it, which goes when it goes.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sirtaki-submitter
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, delete]}
  - {apiGroups: [batch], resources: [jobs/finalizers], verbs: [update]}
  - {apiGroups: [kubeflow.org], resources: [mpijobs, tfjobs], verbs: [create, get, list, delete]}
  - {apiGroups: [kubeflow.org], resources: [tfjobs/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [services, secrets], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  # The rest is only for jobs with a master. Each gets a role of its own, and one can grant only rights that one has.
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [create]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings], verbs: [create]}
  - {apiGroups: [batch], resources: [jobs], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  - {apiGroups: [""], resources: [services], verbs: [get]}
