x-image: &image ${REDIS_IMAGE:-redis:7-alpine}

services:
  db:
    image: *image
    healthcheck:
      test: [CMD, redis-cli, ping]
      # Checks go on in every sandbox, so only those during the start are frequent.
      interval: 1h
      start_period: 5m
      start_interval: 1s
  seed:
    image: *image
    command: [redis-cli, -h, db, mset, alice, "100", bob, "20"]
    depends_on:
      db: {condition: service_healthy}
  agent:
    image: *image
    command: [sleep, infinity]
    depends_on:
      seed: {condition: service_completed_successfully}
