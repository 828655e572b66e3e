{{- $me := list . "scheduler" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "metadata" $me | nindent 2 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  selector:
    matchLabels: {{- include "labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "labels" $me | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      {{- include "plainPod" $me | nindent 6 }}
      containers:
        - name: scheduler
          image: {{ .Values.image }}
          command: [sandlot, serve, scheduler]
          env:
            {{- include "controlEnv" . | nindent 12 }}
            - {name: SANDLOT_NATS_CREDENTIALS_FILE, value: /etc/sandlot/control/scheduler.creds}
            - {name: SANDLOT_NATS_TENANTS_CREDENTIALS_FILE, value: /etc/sandlot/control/tenants.creds}
            # For revocations, and for `sandlot admin` in this pod.
            - {name: SANDLOT_NATS_ACCOUNT_SEED_FILE, value: /etc/sandlot/control/account.seed}
            - {name: SANDLOT_STREAM_REPLICAS, value: {{ quote .Values.nats.replicas }}}
            - {name: SANDLOT_POOL_SIZE, value: {{ .Values.pools.base | default 0 | quote }}}
            - {name: SANDLOT_TEMPLATE_POOLS, value: {{ include "pairs" (omit .Values.pools "base") }}}
            - {name: SANDLOT_METRICS_LISTEN, value: "0.0.0.0:9464"}
          ports: [{name: metrics, containerPort: 9464}]
          readinessProbe: {httpGet: {path: /metrics, port: metrics}, timeoutSeconds: 3}
          livenessProbe: {httpGet: {path: /metrics, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          resources: {{ toJson .Values.scheduler.resources }}
          {{- include "confined" . | nindent 10 }}
          volumeMounts:
            - {name: keys, mountPath: /etc/sandlot/control}
            - {name: scratch, mountPath: /tmp}
            {{- include "natsCaMount" . | indent 12 }}
      volumes:
        - {name: keys, secret: {secretName: {{ .Release.Name }}-keys}}
        - {name: scratch, emptyDir: {}}
        {{- include "natsCaVolume" . | indent 8 }}
---
{{ include "budget" $me }}
