# escape=`
ARG TOOLS
FROM ${TOOLS}-with-trigger AS tools

FROM scratch AS chosen
COPY --from=tools / /
COPY . `
     /context/
COPY <<END /greeting
Grüße
END
ENV FOLDER=C:\Users

FROM chosen
COPY missing /
