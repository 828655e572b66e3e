ARG TOOLS
ARG UNUSED=never FLAVOUR=plain

FROM --platform=$BUILDPLATFORM ${TOOLS} AS builder
WORKDIR /out
RUN --mount=type=cache,id=objects,target=/cache,sharing=locked,uid=7,mode=0750 \
    --mount=type=tmpfs,target=/scratch,size=1m \
    --mount=type=bind,source=tree,target=/tree \
    --mount=type=secret,id=token,required,mode=0440,gid=9 \
    --mount=type=secret,id=absent --mount=type=ssh \
    --network=none <<'END'
set -e
echo cached > /cache/object; echo gone > /scratch/file
stat -c '%n %u %g %a' /cache /run/secrets/token > mounts
wc -c < /run/secrets/token > length; cat /tree/a.txt > bound; ls /sys/class/net | grep -c eth > links || :
echo same > first; ln first second; ln -s ../nowhere dangling; mkfifo pipe
echo '#!/bin/sh' > setuid; chown 1200:1300 setuid; chmod 4755 setuid; mkdir -m 1777 sticky
END

FROM builder AS unreachable
RUN exit 1

FROM ${TOOLS}
MAINTAINER nobody
LABEL purpose="a test"
ARG TARGETARCH TARGETOS FLAVOUR
ARG A B=default
ENV GREETING="hello ${A:-nobody}" \
    # A comment within an instruction
    SET=${B:+yes} STRIPPED=${FLAVOUR#pl} QUOTED='$A'
ENV OLD_FORM two words
EXPOSE 80/tcp
STOPSIGNAL SIGINT
HEALTHCHECK --interval=5s CMD ["true"]
COPY --from=builder /out /built
COPY --from=0 --chown=app --chmod=600 /out/bound /built/again
COPY . /context
COPY app.conf /etc/
COPY --link --chown=5:6 tree/*.txt /unused/../linked/
COPY ["with space", "/copied/with space"]
COPY <<one <<-"two" /documents/
$GREETING
one
	$GREETING
	two
ADD bundle.tar.gz /unpacked/
ADD --chown=app:1300 --chmod=0755 tree /added
SHELL ["/bin/sh", "-ec"]
RUN --mount=type=cache,id=objects,target=/cache,uid=7,mode=0750 \
    --mount=from=builder,source=/out,target=/from,rw --network=host \
    cat /cache/object /from/first > /seen; rm /from/first; \
    echo "$TARGETOS/$TARGETARCH $A $B $FLAVOUR ${UNUSED:-unset}" > /arguments; \
    mkdir -p /run/db; mknod /null c 1 3; \
    rm /image/removed /context/tree/a.txt; rm -r /image/emptied /image/to-file /image/to-link; \
    mkdir /image/emptied; echo new > /image/emptied/new; echo file > /image/to-file; \
    ln -s kept /image/to-link; rm /image/link; mkdir /image/link; echo own > /image/link/inner; \
    chmod 700 /image/kept; chown 3:4 /image/kept/inner; echo more >> /image/hard; \
    mv /image/moved /image/renamed; echo é > "$(printf '/not-utf-8-\351')"
USER app:1300
WORKDIR /srv
WORKDIR relative
RUN ["/bin/sh", "-c", "id > id; pwd > pwd"]
VOLUME /data
ENTRYPOINT ["sleep"]
CMD ["600"]
