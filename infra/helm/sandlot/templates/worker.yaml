{{- $me := list . "worker" }}
{{- define "drainFirst" -}}
lifecycle:
  preStop:
    exec:
      command: [sandlot, leave, --timeout, {{ quote .Values.worker.drainSeconds }}]
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "metadata" $me | nindent 2 }}
spec:
  # One at a time, so that its sandboxes have somewhere to go.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 1}}
  minReadySeconds: 10
  selector:
    matchLabels: {{- include "labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "labels" $me | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-worker
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.worker.nodeSelector }}
      tolerations: {{ toJson .Values.worker.tolerations }}
      priorityClassName: {{ quote .Values.worker.priorityClassName }}
      terminationGracePeriodSeconds: {{ add .Values.worker.drainSeconds 30 }}
      # So that the VMs can outlive the worker's container.
      hostPID: true
      securityContext: {runAsUser: 0}
      initContainers:
        - name: enrol
          image: {{ .Values.image }}
          command: [sandlot, admin, kube, enrol, "https://{{ .Release.Name }}-enroller:7902"]
          args:
            - --tls-key=/etc/sandlot/enrolment/tls.key
            - --token=/run/enrolment/token
            - --into=/etc/sandlot/worker
          {{- include "confined" . | nindent 10 }}
          volumeMounts:
            - {name: enrolment, mountPath: /etc/sandlot/enrolment}
            - {name: token, mountPath: /run/enrolment}
            - {name: keys, mountPath: /etc/sandlot/worker}
        {{- with .Values.worker.localDisks }}
        - name: disks
          image: {{ $.Values.image }}
          command: [mount-disks, /var/lib/sandlot, {{ quote . }}]
          securityContext: {privileged: true}
          volumeMounts:
            - {name: data, mountPath: /var/lib/sandlot, mountPropagation: Bidirectional}
            - {name: devices, mountPath: /dev}
        {{- end }}
      containers:
        {{- range $service := list "worker" "snapshotter" }}
        - name: {{ $service }}
          image: {{ $.Values.image }}
          command:
            - sh
            - -c
            - read -r id < /etc/sandlot/worker/worker.id; SANDLOT_WORKER_ID=$id exec sandlot serve {{ $service }}
          # Both wait, since the snapshotter stores what the worker gives up.
          {{- include "drainFirst" $ | nindent 10 }}
          env:
            {{- include "env" $ | nindent 12 }}
            - {name: SANDLOT_DATA_DIR, value: /var/lib/sandlot}
            - {name: SANDLOT_NATS_CREDENTIALS_FILE, value: /etc/sandlot/worker/{{ $service }}.creds}
            - {name: SANDLOT_WORKER_KEY_FILE, value: /etc/sandlot/worker/worker.key}
          {{- if eq $service "worker" }}
            - {name: SANDLOT_CACHE_DIR, value: /var/cache/sandlot}
            - {name: SANDLOT_WORKER_LISTEN, value: "0.0.0.0:7901"}
            - {name: SANDLOT_WORKER_ADVERTISE_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports: [{name: link, containerPort: 7901}]
          readinessProbe:
            exec: {command: [test, -e, /var/lib/sandlot/worker/working]}
            periodSeconds: 5
          resources: {{ toJson $.Values.worker.resources }}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: keys, mountPath: /etc/sandlot/worker}
            - {name: data, mountPath: /var/lib/sandlot, mountPropagation: Bidirectional}
            - {name: cache, mountPath: /var/cache/sandlot}
            - {name: devices, mountPath: /dev}
          {{- else }}
            - {name: SANDLOT_STORE_URL, value: {{ quote $.Values.store.url }}}
            - {name: SANDLOT_PEER_STORES, value: {{ include "pairs" $.Values.regions.stores }}}
            {{- include "variables" $.Values.store.env | indent 12 }}
          {{- with $.Values.store.secret }}
          envFrom: [{secretRef: {name: {{ . }}}}]
          {{- end }}
          resources: {requests: {cpu: 250m, memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: keys, mountPath: /etc/sandlot/worker}
            - {name: data, mountPath: /var/lib/sandlot, mountPropagation: HostToContainer}
          {{- end }}
            {{- include "natsCaMount" $ | indent 12 }}
        {{- end }}
      volumes:
        - {name: keys, emptyDir: {medium: Memory}}
        {{- include "natsCaVolume" . | indent 8 }}
        - {name: enrolment, secret: {secretName: {{ .Release.Name }}-enrolment}}
        - name: token
          projected:
            sources: [{serviceAccountToken: {path: token, audience: sandlot-enrolment, expirationSeconds: 600}}]
        - {name: data, hostPath: {path: {{ .Values.worker.hostPath }}/data, type: DirectoryOrCreate}}
        - {name: cache, hostPath: {path: {{ .Values.worker.hostPath }}/cache, type: DirectoryOrCreate}}
        - {name: devices, hostPath: {path: /dev}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "metadata" $me | nindent 2 }}
