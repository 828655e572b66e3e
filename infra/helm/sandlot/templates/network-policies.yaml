{{- if .Values.networkPolicy.enabled }}
{{- $from := dict }}
{{- range list "api" "scheduler" "worker" "nats" }}
{{- $labels := include "labels" (list $ .) | fromYaml }}
{{- $_ := set $from . (dict "podSelector" (dict "matchLabels" $labels)) }}
{{- end }}
{{- $policy := .Values.networkPolicy }}
{{- /* Who may reach which port of each component. All else is dropped. */}}
{{- $open := dict
  "api" (dict "7900" "anyone")
  "scheduler" (dict "9464" $policy.metricsFrom)
  "worker" (dict "7901" (list $from.api))
  "enroller" (dict "7902" (list $from.worker))
  "nats" (dict
    "4222" (concat (list $from.api $from.scheduler $from.worker) $policy.natsFrom)
    "6222" (list $from.nats)
    "7422" (ternary "anyone" list .Values.regions.hub.enabled))
}}
{{- range $component, $ports := $open }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "labels" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $port, $peers := $ports }}
    {{- if $peers }}
    - ports: [{port: {{ $port }}}]
      {{- if kindIs "slice" $peers }}
      from: {{ toJson $peers }}
      {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
