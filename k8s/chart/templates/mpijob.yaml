{{- if and .Values.command (eq .Values.kind "mpijob") }}
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ include "sirtaki.labels" (list . "") }}
spec:
  slotsPerWorker: {{ include "sirtaki.slots" . }}
  sshAuthMountPath: /etc/sirtaki-ssh
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy: {cleanPodPolicy: Running, backoffLimit: 0}
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: Never
      template:
        metadata:
          labels: {{ include "sirtaki.labels" (list . "launcher") }}
        spec:
          {{- include "sirtaki.podSettings" (list . .Values.serviceAccount) | nindent 10 }}
          containers:
            - name: main
              {{- include "sirtaki.container" (list . "") | nindent 14 }}
              command:
                {{- $words := list "sirtaki" "run" "--mpi" "--hostfile" "/etc/mpi/hostfile" "--ssh-port" "2222"
                      "--ssh-identity" "/etc/sirtaki-ssh/id_rsa" }}
                {{- range list "StrictHostKeyChecking=no" "UserKnownHostsFile=/dev/null" "LogLevel=ERROR" "ConnectionAttempts=60" }}
                {{- $words = concat $words (list "--ssh-option" .) }}
                {{- end }}
                {{- range concat (keys .Values.env | sortAlpha) (keys .Values.secretEnv | sortAlpha) }}
                {{- $words = concat $words (list "-x" .) }}
                {{- end }}
                {{- append $words "--" | toYaml | nindent 16 }}
                {{- include "sirtaki.command" . | trim | nindent 16 }}
              env:
                {{- include "sirtaki.variables" . | trim | nindent 16 }}
    Worker:
      replicas: {{ int .Values.workers }}
      restartPolicy: Never
      template:
        metadata:
          labels: {{ include "sirtaki.labels" (list . "worker") }}
        spec:
          {{- include "sirtaki.worker" . | nindent 10 }}
              command: [
                /usr/sbin/sshd, -De, -f, /dev/null, -p, "2222", -h, /etc/sirtaki-ssh/id_rsa,
                -o, PidFile=none, -o, StrictModes=no, -o, AuthorizedKeysFile=/etc/sirtaki-ssh/authorized_keys,
                -o, PasswordAuthentication=no]
              readinessProbe: {tcpSocket: {port: 2222}, periodSeconds: 5}
{{- end }}
