name: sandlot

x-image: &image
  image: ${SANDLOT_IMAGE:-sandlot}
  restart: unless-stopped

x-bus: &bus
  SANDLOT_REGION: ${SANDLOT_REGION:-local}
  SANDLOT_NATS_URL: nats://nats:4222

x-control: &control
  <<: *bus
  SANDLOT_DATABASE_URL: postgresql://sandlot:${POSTGRES_PASSWORD:?see README.md}@postgres/sandlot
  SANDLOT_ENCRYPTION_KEY_FILE: /etc/sandlot/control/encryption.key
  SANDLOT_NATS_ACCOUNT_SEED_FILE: /etc/sandlot/control/account.seed
  SANDLOT_CHECKPOINT_EVERY_S: ${SANDLOT_CHECKPOINT_EVERY_S:-}
  SANDLOT_TENANT_QUEUE_LIMIT: ${SANDLOT_TENANT_QUEUE_LIMIT:-}

x-s3-key: &s3-key
  AWS_ACCESS_KEY_ID: sandlot
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?see README.md}

# A service stops before those that it depends on, so the worker finds all it needs for its drain.
services:
  keys:
    <<: *image
    restart: "no"
    command: [sandlot, admin, bootstrap, /etc/sandlot, --worker, compose]
    environment: *bus
    network_mode: none
    volumes:
      - control-keys:/etc/sandlot/control
      - nats-keys:/etc/sandlot/nats
      - worker-keys:/etc/sandlot/worker

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:15}
    restart: unless-stopped
    environment:
      POSTGRES_USER: sandlot
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?see README.md}
    networks: [database]
    volumes: ["postgres:/var/lib/postgresql/data"]

  nats:
    image: ${NATS_IMAGE:-nats:2.15-alpine}
    restart: unless-stopped
    entrypoint: [nats-server]
    command: [--config, /etc/sandlot/nats/trust.conf, --jetstream, --store_dir, /data]
    volumes: ["nats-keys:/etc/sandlot/nats:ro", "nats:/data"]
    depends_on:
      keys: {condition: service_completed_successfully}

  s3:
    image: ${S3_IMAGE:-chrislusf/seaweedfs:4.18}
    restart: unless-stopped
    entrypoint: [weed]
    command:
      - server
      - -dir=/data
      - -ip=s3
      - -ip.bind=0.0.0.0
      - -s3
      # At the default port, 4.18's parts spell the master's address in two ways, and so
      # reconnect as they start. A race there can leave it spinning for good.
      - -master.port.grpc=19334
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
    environment:
      <<: *s3-key
      WEED_MASTER_VOLUME_GROWTH_COPY_1: "1"
    # Its other ports take no key, so of the services only the snapshotter shares this network.
    networks: [store]
    volumes: ["s3:/data"]

  bucket:
    <<: *image
    restart: "no"
    command:
      - python
      - -c
      - |
        import httpx
        http = httpx.Client(transport=httpx.HTTPTransport(retries=9), timeout=60)
        if (answer := http.post("http://s3:8888/buckets/sandlot/")).status_code != 409:
            answer.raise_for_status()
        # For 15 s after its start it holds writes back, which is longer than a snapshot waits.
        # Only the very first, which makes a volume, passes at once.
        probe = "http://s3:8888/buckets/sandlot/probe"
        for _ in range(2):
            http.put(probe, content=bytes(4096)).raise_for_status()
        http.delete(probe).raise_for_status()
    networks: [store]
    depends_on:
      s3: {condition: service_started}

  migrate:
    <<: *image
    restart: "no"
    command: [sandlot, admin, migrate]
    environment: *control
    networks: [database]
    volumes: ["control-keys:/etc/sandlot/control:ro"]
    depends_on:
      keys: {condition: service_completed_successfully}
      postgres: {condition: service_started}

  scheduler:
    <<: *image
    command: [sandlot, serve, scheduler]
    environment:
      <<: *control
      SANDLOT_NATS_CREDENTIALS_FILE: /etc/sandlot/control/scheduler.creds
      SANDLOT_NATS_TENANTS_CREDENTIALS_FILE: /etc/sandlot/control/tenants.creds
      SANDLOT_POOL_SIZE: ${SANDLOT_POOL_SIZE:-4}
    networks: [default, database]
    volumes: ["control-keys:/etc/sandlot/control:ro"]
    depends_on: &after-migration
      migrate: {condition: service_completed_successfully}
      postgres: {condition: service_started}
      nats: {condition: service_started}

  api:
    <<: *image
    command: [sandlot, serve, api]
    environment:
      <<: *control
      SANDLOT_NATS_CREDENTIALS_FILE: /etc/sandlot/control/api.creds
      SANDLOT_LISTEN: 0.0.0.0:7900
    networks: [default, database]
    ports: ["${SANDLOT_LISTEN:-127.0.0.1:7900}:7900"]
    volumes: ["control-keys:/etc/sandlot/control:ro"]
    depends_on: *after-migration
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:7900/readyz?of=services', trust_env=False).raise_for_status()"]
      interval: 10s
      # The worker builds the guest at its first start.
      start_period: 15m

  snapshotter:
    <<: *image
    user: root
    command: [sandlot, serve, snapshotter]
    environment:
      <<: [*bus, *s3-key]
      SANDLOT_WORKER_ID: compose
      SANDLOT_DATA_DIR: /var/lib/sandlot
      SANDLOT_NATS_CREDENTIALS_FILE: /etc/sandlot/worker/snapshotter.creds
      SANDLOT_WORKER_KEY_FILE: /etc/sandlot/worker/worker.key
      SANDLOT_STORE_URL: s3://sandlot/snapshots
      AWS_ENDPOINT_URL: http://s3:8333
    networks: [default, store]
    volumes:
      - worker-keys:/etc/sandlot/worker:ro
      - ${SANDLOT_HOST_DIR:-/var/lib/sandlot-compose}:/var/lib/sandlot:rslave
    depends_on:
      nats: {condition: service_started}
      s3: {condition: service_started}
      bucket: {condition: service_completed_successfully}

  worker:
    <<: *image
    user: root
    privileged: true
    # So that its VMs can outlive the container.
    pid: host
    cgroup: host
    command:
      - sh
      - -c
      - sandlot serve worker & trap 'sandlot leave --timeout 840; kill $$!; wait' TERM; wait $$!
    stop_grace_period: 15m
    environment:
      <<: *bus
      SANDLOT_WORKER_ID: compose
      SANDLOT_DATA_DIR: /var/lib/sandlot
      SANDLOT_CACHE_DIR: /var/cache/sandlot
      SANDLOT_NATS_CREDENTIALS_FILE: /etc/sandlot/worker/worker.creds
      SANDLOT_WORKER_KEY_FILE: /etc/sandlot/worker/worker.key
      SANDLOT_WORKER_LISTEN: 0.0.0.0:7901
      SANDLOT_WORKER_ADVERTISE_HOST: worker
      SANDLOT_ALLOW_EMULATION: ${SANDLOT_ALLOW_EMULATION:-}
      SANDLOT_DISK_OVERCOMMIT: ${SANDLOT_DISK_OVERCOMMIT:-}
      SANDLOT_PREPARE_TEMPLATES: ${SANDLOT_PREPARE_TEMPLATES:-}
    volumes:
      - worker-keys:/etc/sandlot/worker:ro
      - cache:/var/cache/sandlot
      # It mounts a btrfs image in there, which the snapshotter must see.
      - ${SANDLOT_HOST_DIR:-/var/lib/sandlot-compose}:/var/lib/sandlot:rshared
      # For the loop device that this makes.
      - /dev:/dev
    depends_on:
      scheduler: {condition: service_started}
      snapshotter: {condition: service_started}

networks:
  database: {internal: true}
  store: {internal: true}

volumes:
  cache:
  control-keys:
  nats:
  nats-keys:
  postgres:
  s3:
  worker-keys:
