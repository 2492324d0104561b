# Only the pods of Sirtaki's jobs in this namespace may connect to such pods. Ranks listen on ports that the kernel
# picks, so it names none. It covers masters and parameter servers too. If you also limit egress, let a master
# (sirtaki/role=master) reach the API server. The Helm chart makes a narrower policy, for its own job alone.
#
#   kubectl apply -n NAMESPACE -f k8s/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sirtaki
spec:
  podSelector:
    matchExpressions:
      - {key: sirtaki/job, operator: Exists}
      - {key: app.kubernetes.io/managed-by, operator: NotIn, values: [Helm]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: sirtaki/job, operator: Exists}
