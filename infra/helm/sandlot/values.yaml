# Built from infra/container, and pushed to a registry of yours.
image: ""
imagePullSecrets: []

# Part of every id, and fixed once the database exists.
region: local

# A secret whose key `url` is postgresql://USER:PASSWORD@HOST/DATABASE.
databaseSecret: ""

store:
  # s3://bucket/prefix
  url: ""
  # Such as AWS_REGION and AWS_ENDPOINT_URL.
  env: {}
  # A secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Not needed with a pod identity.
  secret: ""

# How many pre-booted microVMs each worker keeps: of `base`, and of any TENANT/TEMPLATE.
pools:
  base: 4

# More SANDLOT_* settings, for all four services. SANDLOT_PREPARE_TEMPLATES: "docker,science" has
# each worker build those templates when it starts.
settings: {}

api:
  replicas: 2
  resources: {requests: {cpu: 250m, memory: 256Mi}}
  # The API's host name. Sandboxes' ports are at PORT-ID.portsDomain.
  host: ""
  portsDomain: localhost
  # Callers come by HTTPS. An ingress with a tlsSecret implies this.
  behindTls: false
  service: {type: ClusterIP, port: 80, annotations: {}, sourceRanges: []}

ingress:
  enabled: false
  className: ""
  annotations: {}
  # A certificate for api.host and *.portsDomain.
  tlsSecret: ""

scheduler:
  replicas: 2
  resources: {requests: {cpu: 250m, memory: 256Mi}}

worker:
  nodeSelector: {sandlot.dev/kvm: "true"}
  tolerations: [{key: sandlot.dev/kvm, operator: Exists}]
  # The kubelet evicts any other pod from a node that runs short, and gives it no time to drain.
  priorityClassName: system-node-critical
  # On the node. It outlives the pod.
  hostPath: /var/lib/sandlot-k8s
  # A pattern of empty disks, which become one btrfs for the worker's data.
  localDisks: ""
  # How long a pod that is stopped may take to move its sandboxes away.
  drainSeconds: 900
  # The VMs lie outside the pod's cgroup, so Kubernetes does not count them.
  resources: {requests: {cpu: "1", memory: 1Gi}}

nats:
  image: nats:2.15-alpine
  # 1 or 3.
  replicas: 3
  # For clients and between the servers, with a private CA: `ca.pem` of the secret RELEASE-nats.
  tls: true
  # More names or addresses for the certificate, beside those inside the cluster.
  names: []
  resources: {requests: {cpu: 100m, memory: 256Mi}}

regions:
  # The API's URL in each region, this one's too. Streams cross there, as WebSockets, so each
  # region's api pods must be let in: see api.service.sourceRanges.
  urls: {}
  # A secret whose key `peer.key` has 64 hex digits, the same in each region.
  peerKeySecret: ""
  # The store of every other region. Moves, replicas, templates and copies of snapshots are read
  # from there, so `store` needs s3:GetObject and s3:ListBucket on each.
  stores: {}
  # One region is the hub, and the others' NATS connect to this service of its own.
  # With `tls`, put the service's host name into nats.names.
  hub: {enabled: false, tls: false, type: LoadBalancer, annotations: {}, sourceRanges: []}
  # In the others: nats://HOST:7422 or tls://HOST:7422, and a copy of the hub's secret RELEASE-leaf.
  hubUrl: ""
  hubSecret: ""

networkPolicy:
  enabled: true
  # Who else may reach the schedulers' metrics, and NATS for tenants' streams.
  metricsFrom: [{namespaceSelector: {}}]
  natsFrom: []
