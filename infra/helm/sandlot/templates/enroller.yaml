{{- $me := list . "enroller" }}
# Gives each worker's pod the credentials of its own node.
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "metadata" $me | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "labels" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "labels" $me | nindent 8 }}
    spec:
      {{- include "plainPod" $me | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-enroller
      containers:
        - name: enroller
          image: {{ .Values.image }}
          command: [sandlot, admin, kube, enroller]
          args:
            - --listen=0.0.0.0:7902
            - --keys-dir=/etc/sandlot/control
            - --tls-key=/etc/sandlot/enrolment/tls.key
            - --account=/run/account
            - --user=system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}-worker
          env: {{- include "controlEnv" . | nindent 12 }}
          ports: [{name: enrolment, containerPort: 7902}]
          readinessProbe: {tcpSocket: {port: enrolment}, periodSeconds: 5}
          resources: {requests: {cpu: 10m, memory: 96Mi}}
          {{- include "confined" . | nindent 10 }}
          volumeMounts:
            - {name: keys, mountPath: /etc/sandlot/control}
            - {name: enrolment, mountPath: /etc/sandlot/enrolment}
            - {name: account, mountPath: /run/account}
      volumes:
        - {name: keys, secret: {secretName: {{ .Release.Name }}-keys}}
        - {name: enrolment, secret: {secretName: {{ .Release.Name }}-enrolment}}
        {{- include "accountVolume" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "metadata" $me | nindent 2 }}
spec:
  selector: {{- include "labels" $me | nindent 4 }}
  ports: [{name: enrolment, port: 7902}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "metadata" $me | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Namespace }}-{{ .Release.Name }}-enroller
  labels: {{- include "labels" $me | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects: [{kind: ServiceAccount, name: {{ .Release.Name }}-enroller, namespace: {{ .Release.Namespace }}}]
