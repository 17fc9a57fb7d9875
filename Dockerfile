# One image for every role, and for the bus. The version of nats-server is the one in
# bus/holon_bus/server/suppliers.py.
FROM nats:2.14.5-scratch AS nats

FROM python:3.12-slim-trixie AS build
COPY . /source
RUN python -m venv /opt/holon \
    && /opt/holon/bin/pip install --no-cache-dir --constraint /source/requirements.lock "/source[otel,slack,telegram]"

FROM python:3.12-slim-trixie
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap ca-certificates curl git openssh-client \
    && rm -rf /var/lib/apt/lists/*
COPY --from=nats /nats-server /usr/local/bin/nats-server
COPY --from=build /opt/holon /opt/holon
# It should own the mounted workspace. A new volume takes its owner from the folder under it.
ARG HOLON_UID=1000
RUN useradd --create-home --uid "$HOLON_UID" holon \
    && install -d -o holon -g holon -m 700 /data \
    && ln -s /opt/holon/bin/holon /usr/local/bin/holon
USER $HOLON_UID
ENV HOLON_HOME=/data
WORKDIR /home/holon
EXPOSE 7878
CMD ["holon", "serve", "--access", "lan"]
