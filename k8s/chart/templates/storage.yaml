{{- $storage := .Values.storage }}
{{- if has $storage.kind (list "efs" "fsx") }}
{{- $claim := include "sirtaki.claim" . }}
{{- $volume := printf "%s.%s" $claim .Release.Namespace }}
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $volume }}
  labels: {{ include "sirtaki.labels" (list . "") }}
spec:
  # Kubernetes demands a size, and neither driver reads it.
  capacity: {storage: 1Ti}
  accessModes: [ReadWriteMany]
  persistentVolumeReclaimPolicy: Retain
  claimRef: {namespace: {{ quote .Release.Namespace }}, name: {{ $claim }}}
  {{- if eq $storage.kind "efs" }}
  csi:
    driver: efs.csi.aws.com
    volumeHandle: {{ $storage.efs.fileSystemId }}{{ with $storage.efs.accessPointId }}::{{ . }}{{ end }}
  {{- else }}
  mountOptions: [flock]
  csi:
    driver: fsx.csi.aws.com
    volumeHandle: {{ $storage.fsx.fileSystemId }}
    volumeAttributes: {dnsname: {{ quote $storage.fsx.dnsName }}, mountname: {{ quote $storage.fsx.mountName }}}
  {{- end }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $claim }}
  labels: {{ include "sirtaki.labels" (list . "") }}
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  volumeName: {{ $volume }}
  resources: {requests: {storage: 1Ti}}
{{- end }}
{{- if eq $storage.kind "fsx" }}
---
# A new Lustre file system belongs to root. This is the chart's only pod that runs as root, and it may only chown.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-chown
  labels: {{ include "sirtaki.labels" (list . "staging") }}
spec:
  template:
    metadata:
      labels: {{ include "sirtaki.labels" (list . "staging") }}
    spec:
      restartPolicy: OnFailure
      {{- include "sirtaki.podSettings" (list . "") | nindent 6 }}
      volumes: {{ include "sirtaki.volumes" . }}
      containers:
        - name: main
          image: {{ quote .Values.staging.image }}
          securityContext:
            {runAsNonRoot: false, runAsUser: 0, allowPrivilegeEscalation: false, capabilities: {drop: [ALL], add: [CHOWN]}}
          volumeMounts: {{ include "sirtaki.mounts" . }}
          command: [chown, "{{ int .Values.user }}:{{ int .Values.user }}", /shared]
{{- end }}
