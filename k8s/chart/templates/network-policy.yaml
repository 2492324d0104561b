{{- if .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-job
  labels: {{ include "sirtaki.labels" (list . "") }}
spec:
  podSelector:
    matchLabels: {sirtaki/job: {{ quote .Release.Name }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {sirtaki/job: {{ quote .Release.Name }}}
{{- end }}
