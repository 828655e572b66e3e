{{- if .Values.ingress.enabled }}
{{- if eq .Values.api.portsDomain "localhost" }}{{ fail "an ingress needs api.portsDomain" }}{{ end }}
{{- $hosts := list (required "an ingress needs api.host" .Values.api.host) (printf "*.%s" .Values.api.portsDomain) }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "metadata" (list . "api") | nindent 2 }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls: [{hosts: {{ toJson $hosts }}, secretName: {{ . }}}]
  {{- end }}
  rules:
    {{- range $hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ $.Release.Name }}-api, port: {name: http}}}
    {{- end }}
{{- end }}
