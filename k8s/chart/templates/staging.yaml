{{- $staging := .Values.staging }}
{{- if $staging.source }}
{{- if and $staging.createServiceAccount $staging.serviceAccount }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $staging.serviceAccount }}
  labels: {{ include "sirtaki.labels" (list . "") }}
---
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-staging
  labels: {{ include "sirtaki.labels" (list . "staging") }}
spec:
  template:
    metadata:
      labels: {{ include "sirtaki.labels" (list . "staging") }}
    spec:
      restartPolicy: Never
      {{- include "sirtaki.podSettings" (list . $staging.serviceAccount) | nindent 6 }}
      volumes: {{ include "sirtaki.volumes" . }}
      containers:
        - name: main
          {{- include "sirtaki.container" (list . $staging.image) | nindent 10 }}
          volumeMounts: {{ include "sirtaki.mounts" . }}
          env: [{name: HOME, value: /tmp}]
          command:
            - /bin/sh
            - -ec
            - |
              mkdir -p "$1"
              while echo $((beats += 1)) >"$2.pulse"; do sleep 10; done &
              aws s3 sync --only-show-errors "$0" "$1"
              touch "$2"
            - {{ include "sirtaki.literal" $staging.source }}
            - /shared/{{ $staging.folder }}
            - {{ include "sirtaki.stagedMark" . }}
{{- end }}
