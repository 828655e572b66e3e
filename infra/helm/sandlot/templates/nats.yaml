{{- $me := list . "nats" }}
{{- $regions := .Values.regions }}
{{- if and $regions.hub.tls (not (and .Values.nats.tls .Values.nats.names)) }}
{{- fail "regions.hub.tls needs nats.tls, and the hub's host name in nats.names" }}
{{- end }}
{{- define "natsConfiguration" -}}
{{- $identity := `cert_file: "/etc/nats/tls/tls.pem", key_file: "/etc/nats/tls/tls.pem", timeout: 10` -}}
include "keys/trust.conf"
server_name: $POD_NAME
port: 4222
http_port: 8222
ping_interval: "5s"
{{- if .Values.nats.tls }}
tls { {{ $identity }} }
{{- end }}
jetstream {store_dir: "/data", domain: "{{ .Values.region }}"}
{{- if gt (int .Values.nats.replicas) 1 }}
cluster {
  name: "{{ .Values.region }}"
  port: 6222
  no_advertise: true
  {{- if .Values.nats.tls }}
  tls { {{ $identity }}, ca_file: "/etc/nats/tls/ca.pem" }
  {{- end }}
  routes: {{ include "natsUrls" (list . 6222) | splitList "," | toJson }}
}
{{- end }}
{{- if .Values.regions.hub.enabled }}
leafnodes {
  port: 7422
  no_advertise: true
  {{- if .Values.regions.hub.tls }}
  tls { {{ $identity }} }
  {{- end }}
}
{{- else if .Values.regions.hubUrl }}
leafnodes {
  remotes: [{
    url: "{{ .Values.regions.hubUrl }}"
    account: $ACCOUNT
    credentials: "/etc/nats/hub/leaf.creds"
    {{- if hasPrefix "tls://" .Values.regions.hubUrl }}
    tls {ca_file: "/etc/nats/hub/ca.pem", timeout: 10}
    {{- end }}
  }]
}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "metadata" $me | nindent 2 }}
data:
  server.conf: | {{- include "natsConfiguration" . | nindent 4 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "metadata" $me | nindent 2 }}
spec:
  serviceName: {{ .Release.Name }}-nats
  replicas: {{ .Values.nats.replicas }}
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: {{- include "labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "labels" $me | nindent 8 }}
      annotations: {configuration: {{ print (include "natsConfiguration" .) .Values.nats.names | sha256sum | quote }}}
    spec:
      {{- include "plainPod" $me | nindent 6 }}
      containers:
        - name: nats
          image: {{ .Values.nats.image }}
          command: [nats-server, --config, /etc/nats/server.conf]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: ACCOUNT, valueFrom: {secretKeyRef: {name: {{ .Release.Name }}-nats, key: account.pub}}}
          ports: [{name: monitor, containerPort: 8222}]
          readinessProbe: {httpGet: {path: /healthz, port: monitor}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {httpGet: {path: /varz, port: monitor}, timeoutSeconds: 5, failureThreshold: 6}
          resources: {{ toJson .Values.nats.resources }}
          {{- include "confined" . | nindent 10 }}
          volumeMounts:
            - {name: configuration, mountPath: /etc/nats}
            - {name: data, mountPath: /data}
      volumes:
        - name: configuration
          projected:
            sources:
              - configMap: {name: {{ .Release.Name }}-nats}
              - secret: {name: {{ .Release.Name }}-nats, items: [{key: trust.conf, path: keys/trust.conf}]}
              {{- if .Values.nats.tls }}
              - secret:
                  name: {{ .Release.Name }}-nats
                  items: [{key: tls.pem, path: tls/tls.pem}, {key: ca.pem, path: tls/ca.pem}]
              {{- end }}
              {{- if $regions.hubUrl }}
              - secret:
                  name: {{ required "regions.hubUrl needs regions.hubSecret" $regions.hubSecret }}
                  items:
                    - {key: leaf.creds, path: hub/leaf.creds}
                    {{- if hasPrefix "tls://" $regions.hubUrl }}
                    - {key: ca.pem, path: hub/ca.pem}
                    {{- end }}
              {{- end }}
        # PostgreSQL is the record, and the scheduler makes lost streams again.
        - {name: data, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {{- include "metadata" $me | nindent 2 }}
spec:
  clusterIP: None
  # None is ready before they have found each other.
  publishNotReadyAddresses: true
  selector: {{- include "labels" $me | nindent 4 }}
  ports: [{name: client, port: 4222}, {name: cluster, port: 6222}]
{{- if $regions.hub.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "metadata" (list . "hub") | nindent 2 }}
  annotations: {{ toJson $regions.hub.annotations }}
spec:
  type: {{ $regions.hub.type }}
  loadBalancerSourceRanges: {{ toJson $regions.hub.sourceRanges }}
  selector: {{- include "labels" $me | nindent 4 }}
  ports: [{name: leaf, port: 7422}]
{{- end }}
---
{{ include "budget" $me }}
