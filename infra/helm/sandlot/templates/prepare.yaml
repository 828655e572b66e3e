{{- $me := list . "prepare" }}
{{- define "hook" -}}
{{ include "metadata" (index . 0) }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-weight: {{ index . 1 | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "hook" (list $me -1) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "hook" (list $me -1) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, update]
    resourceNames:
      {{- range list "keys" "leaf" "nats" "enrolment" "api-key" }}
      - {{ $.Release.Name }}-{{ . }}
      {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "hook" (list $me -1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-prepare}
subjects: [{kind: ServiceAccount, name: {{ .Release.Name }}-prepare, namespace: {{ .Release.Namespace }}}]
---
# Makes the keys, and migrates. Helm does not own those secrets, so an uninstall keeps them.
apiVersion: batch/v1
kind: Job
metadata: {{- include "hook" (list $me 0) | nindent 2 }}
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "labels" $me | nindent 8 }}
    spec:
      {{- include "plainPod" $me | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-prepare
      restartPolicy: Never
      containers:
        - name: prepare
          image: {{ .Values.image }}
          command: [sandlot, admin, kube, prepare, {{ .Release.Name }}, --account, /run/account]
          {{- if .Values.nats.tls }}
          args: [--nats-hosts, {{ include "natsHosts" . | quote }}]
          {{- end }}
          env: {{- include "controlEnv" . | nindent 12 }}
          {{- include "confined" . | nindent 10 }}
          volumeMounts: [{name: account, mountPath: /run/account}]
      volumes: {{- include "accountVolume" . | nindent 8 }}
