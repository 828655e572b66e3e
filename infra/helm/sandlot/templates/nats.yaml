{{- $me := list . "nats" }}
{{- $regions := .Values.regions }}
{{- define "natsConfiguration" -}}
include "keys/trust.conf"
server_name: $POD_NAME
port: 4222
http_port: 8222
ping_interval: "5s"
jetstream {store_dir: "/data", domain: "{{ .Values.region }}"}
{{- if gt (int .Values.nats.replicas) 1 }}
cluster {
  name: "{{ .Values.region }}"
  port: 6222
  no_advertise: true
  routes: {{ include "natsUrls" (list . 6222) | splitList "," | toJson }}
}
{{- end }}
{{- if .Values.regions.hub.enabled }}
leafnodes {port: 7422, no_advertise: true}
{{- else if .Values.regions.hubUrl }}
leafnodes {
  remotes: [{url: "{{ .Values.regions.hubUrl }}", account: $ACCOUNT, credentials: "/etc/nats/hub/leaf.creds"}]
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
      annotations: {configuration: {{ include "natsConfiguration" . | sha256sum | quote }}}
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
              {{- if $regions.hubUrl }}
              - secret:
                  name: {{ required "regions.hubUrl needs regions.hubSecret" $regions.hubSecret }}
                  items: [{key: leaf.creds, path: hub/leaf.creds}]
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
