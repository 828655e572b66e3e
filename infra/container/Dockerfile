# One image for all four services. Build it from the top of the checkout:
#   docker build -f infra/container/Dockerfile -t sandlot .
ARG BASE=debian:12-slim

FROM $BASE AS python
RUN apt-get -q update \
    && apt-get -q -y install --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

FROM python AS installed
RUN apt-get -q update && apt-get -q -y install --no-install-recommends python3-venv
COPY . /source
# For a build behind package mirrors.
ARG PIP_INDEX_URL
ARG npm_config_registry
RUN python3 -m venv /opt/sandlot \
    && /opt/sandlot/bin/pip install --quiet --constraint /source/constraints.txt /source

FROM python
COPY --from=installed /opt/sandlot /opt/sandlot
ENV PATH=/opt/sandlot/bin:/opt/firecracker:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
RUN python -m sandlot_cli.stack.host.packages && rm -rf /var/lib/apt/lists/*
# Empty leaves Firecracker out, and workers use QEMU.
ARG FIRECRACKER=1.16.1
RUN [ -z "$FIRECRACKER" ] \
    || SANDLOT_FIRECRACKER_DIR=/opt/firecracker sandlot install firecracker --release "$FIRECRACKER"
COPY infra/container/mount-disks /usr/local/bin/
# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 65202 --home-dir /nonexistent --shell /usr/sbin/nologin sandlot \
    && install -d -o sandlot /etc/sandlot/control /etc/sandlot/nats /etc/sandlot/worker
USER 65202
CMD ["sandlot", "--help"]
