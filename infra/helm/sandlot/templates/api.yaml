{{- $me := list . "api" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "metadata" $me | nindent 2 }}
spec:
  replicas: {{ .Values.api.replicas }}
  selector:
    matchLabels: {{- include "labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "labels" $me | nindent 8 }}
    spec:
      {{- include "plainPod" $me | nindent 6 }}
      containers:
        - name: api
          image: {{ .Values.image }}
          command: [sandlot, serve, api]
          env:
            {{- include "controlEnv" . | nindent 12 }}
            - {name: SANDLOT_NATS_CREDENTIALS_FILE, value: /etc/sandlot/control/api.creds}
            - {name: SANDLOT_LISTEN, value: "0.0.0.0:7900"}
            - {name: SANDLOT_PORTS_DOMAIN, value: {{ .Values.api.portsDomain | quote }}}
            {{- if or .Values.api.behindTls (and .Values.ingress.enabled .Values.ingress.tlsSecret) }}
            - {name: SANDLOT_BEHIND_TLS, value: "true"}
            {{- end }}
            {{- with .Values.regions.urls }}
            - {name: SANDLOT_REGIONS, value: {{ include "pairs" . }}}
            - {name: SANDLOT_PEER_KEY_FILE, value: /etc/sandlot/peers/peer.key}
            {{- end }}
          ports: [{name: http, containerPort: 7900}]
          # It listens only once it has reached the database and the bus.
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 300}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: "/readyz?of=api", port: http}, periodSeconds: 5, timeoutSeconds: 3}
          # Time for load balancers to stop sending to it.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          resources: {{ toJson .Values.api.resources }}
          {{- include "confined" . | nindent 10 }}
          volumeMounts:
            - {name: keys, mountPath: /etc/sandlot/control}
            - {name: scratch, mountPath: /tmp}
            {{- include "natsCaMount" . | indent 12 }}
            {{- if .Values.regions.urls }}
            - {name: peers, mountPath: /etc/sandlot/peers}
            {{- end }}
      volumes:
        - name: keys
          secret:
            secretName: {{ .Release.Name }}-keys
            items: [{key: encryption.key, path: encryption.key}, {key: api.creds, path: api.creds}]
        - {name: scratch, emptyDir: {}}
        {{- include "natsCaVolume" . | indent 8 }}
        {{- if .Values.regions.urls }}
        - name: peers
          secret:
            secretName: {{ required "regions.urls needs regions.peerKeySecret" .Values.regions.peerKeySecret }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "metadata" $me | nindent 2 }}
  annotations: {{ toJson .Values.api.service.annotations }}
spec:
  type: {{ .Values.api.service.type }}
  loadBalancerSourceRanges: {{ toJson .Values.api.service.sourceRanges }}
  selector: {{- include "labels" $me | nindent 4 }}
  ports: [{name: http, port: {{ .Values.api.service.port }}, targetPort: http}]
---
{{ include "budget" $me }}
