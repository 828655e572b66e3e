{{/* These two take a list of the top context and a component's name. */}}
{{- define "labels" -}}
app.kubernetes.io/name: sandlot
app.kubernetes.io/instance: {{ (index . 0).Release.Name }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "metadata" -}}
name: {{ (index . 0).Release.Name }}-{{ index . 1 }}
namespace: {{ (index . 0).Release.Namespace }}
labels: {{- include "labels" . | nindent 2 }}
{{- end }}

{{/* What the pods that need no privilege share. */}}
{{- define "plainPod" -}}
{{- $top := index . 0 -}}
enableServiceLinks: false
automountServiceAccountToken: false
imagePullSecrets: {{ toJson $top.Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65202
  fsGroup: 65202
  seccompProfile: {type: RuntimeDefault}
affinity:
  # They hold the region's keys, so they keep off the nodes where guests run.
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        preference:
          matchExpressions: [{key: sandlot.dev/kvm, operator: DoesNotExist}]
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "labels" . | nindent 8 }}
{{- end }}

{{- define "confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "accountVolume" -}}
- name: account
  projected:
    sources:
      - serviceAccountToken: {path: token}
      - configMap: {name: kube-root-ca.crt}
      - downwardAPI:
          items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
{{- end }}

{{- define "pairs" -}}
{{- $pairs := list }}
{{- range $name, $value := . }}{{ $pairs = append $pairs (printf "%s=%v" $name $value) }}{{ end }}
{{- join "," $pairs | quote }}
{{- end }}

{{/* Through JSON, or a large number would come out with an exponent. */}}
{{- define "variables" -}}
{{- range $name, $value := . }}
- {name: {{ $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
{{- end }}
{{- end }}

{{- define "natsUrls" -}}
{{- $top := index . 0 }}{{ $port := index . 1 }}{{ $urls := list }}
{{- range until (int $top.Values.nats.replicas) }}
{{- $urls = append $urls (printf "nats://%s-nats-%d.%s-nats:%d" $top.Release.Name . $top.Release.Name $port) }}
{{- end }}
{{- join "," $urls }}
{{- end }}

{{/* The names in NATS's certificate. They cover three servers, so scaling up changes nothing. */}}
{{- define "natsHosts" -}}
{{- $service := printf "%s-nats" .Release.Name }}{{ $namespace := .Release.Namespace }}{{ $hosts := list }}
{{- range $suffix := list "" (printf ".%s" $namespace) (printf ".%s.svc" $namespace) (printf ".%s.svc.cluster.local" $namespace) }}
{{- $hosts = append $hosts (print $service $suffix) }}
{{- range until 3 }}{{ $hosts = append $hosts (printf "%s-%d.%s%s" $service . $service $suffix) }}{{ end }}
{{- end }}
{{- concat $hosts .Values.nats.names | join "," }}
{{- end }}

{{/* These two give a client of NATS the CA alone, without the servers' key. */}}
{{- define "natsCaMount" -}}
{{- if .Values.nats.tls }}
- {name: nats-ca, mountPath: /etc/sandlot/nats}
{{- end }}
{{- end }}

{{- define "natsCaVolume" -}}
{{- if .Values.nats.tls }}
- {name: nats-ca, secret: {secretName: {{ .Release.Name }}-nats, items: [{key: ca.pem, path: ca.pem}]}}
{{- end }}
{{- end }}

{{- define "env" -}}
- {name: SANDLOT_REGION, value: {{ .Values.region | quote }}}
- {name: SANDLOT_NATS_URL, value: {{ include "natsUrls" (list . 4222) | quote }}}
{{- if .Values.nats.tls }}
- {name: SANDLOT_NATS_CA_FILE, value: /etc/sandlot/nats/ca.pem}
{{- end }}
{{- include "variables" .Values.settings }}
{{- end }}

{{- define "controlEnv" -}}
{{ include "env" . }}
- name: SANDLOT_DATABASE_URL
  valueFrom: {secretKeyRef: {name: {{ .Values.databaseSecret | quote }}, key: url}}
- {name: SANDLOT_ENCRYPTION_KEY_FILE, value: /etc/sandlot/control/encryption.key}
{{- end }}

{{- define "budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "labels" . | nindent 6 }}
{{- end }}
