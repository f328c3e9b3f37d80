# Runs a coordinator and two workers on a private network. They are protected only by a token, without TLS, so the only
# published port is that of the status page, on the host's loopback address.
#
#   export EAGERLY_TOKEN=$(openssl rand -hex 24)
#   docker compose -f deploy/compose.yaml up
name: eagerly

x-service: &service
  image: eagerly
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  environment:
    EAGERLY_TOKEN: ${EAGERLY_TOKEN:?Set a token}
    EAGERLY_COORDINATOR: coordinator:7411

services:
  coordinator:
    <<: *service
    command: [coordinator, --listen=0.0.0.0:7411, --http=0.0.0.0:9411, --state=/mnt/state/state.db, --insecure]
    volumes: ["state:/mnt/state"]
    ports: ["127.0.0.1:9411:9411"]
  worker-0:
    <<: *service
    command: [worker, --job=worker, --task=0, --listen=0.0.0.0:2222, --advertise=worker-0, --insecure]
  worker-1:
    <<: *service
    command: [worker, --job=worker, --task=1, --listen=0.0.0.0:2223, --advertise=worker-1, --insecure]

volumes:
  state:
