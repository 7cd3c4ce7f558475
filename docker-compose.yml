# Copy .env.example to .env and fill it in, then: docker compose up --detach --wait
name: earmark

x-settings: &settings
  EARMARK_DATABASE_URL: postgresql://earmark@postgres/earmark
  # Kept out of the URL, where some characters would need escaping.
  PGPASSWORD: &password ${POSTGRES_PASSWORD:?set it in .env}
  EARMARK_ENCRYPTION_KEY: ${EARMARK_ENCRYPTION_KEY:?set it in .env}
  EARMARK_EMBEDDING_MODEL: ${EARMARK_EMBEDDING_MODEL:-}
  EARMARK_BUILTIN_WEIGHTS: ${EARMARK_BUILTIN_WEIGHTS:-}
  EARMARK_SYNTHETIC_SPEECH: ${EARMARK_SYNTHETIC_SPEECH:-}
  EARMARK_SYNTHETIC_DETECTOR: ${EARMARK_SYNTHETIC_DETECTOR:-}
  EARMARK_ANSWER_RECORD_DAYS: ${EARMARK_ANSWER_RECORD_DAYS:-}
  EARMARK_CORES: ${EARMARK_CORES:-}
  EARMARK_PROCESSES: ${EARMARK_PROCESSES:-}
  EARMARK_LOG_LEVEL: ${EARMARK_LOG_LEVEL:-}

x-earmark: &earmark
  build:
    context: .
    args:
      EARMARK_IMAGE_MODEL: ${EARMARK_IMAGE_MODEL:-none}
  init: true
  environment: *settings
  volumes:
    - models:/data/models
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    migrate:
      condition: service_completed_successfully

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 5m # the first start downloads and optimises a model

services:
  postgres:
    image: postgres:17
    # The API opens up to 48 connections and each worker up to 25, so this allows ten workers.
    command: [postgres, -c, max_connections=320]
    environment:
      POSTGRES_USER: earmark
      POSTGRES_PASSWORD: *password
    volumes:
      - database:/var/lib/postgresql/data
    restart: unless-stopped
    healthcheck:
      # Over TCP, because the server that sets up a new database listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, earmark]
      interval: 5s
      timeout: 5s
      retries: 12

  migrate:
    <<: *earmark
    command: [earmark, migrate]
    restart: "no"
    depends_on:
      postgres:
        condition: service_healthy

  api:
    <<: *earmark
    command: [earmark, serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *settings
      EARMARK_API_KEY: ${EARMARK_API_KEY:?set it in .env}
      EARMARK_ADMIN_CALLS_PER_MINUTE: ${EARMARK_ADMIN_CALLS_PER_MINUTE:-}
      EARMARK_OIDC_ISSUER: ${EARMARK_OIDC_ISSUER:-}
      EARMARK_OIDC_CLIENT_ID: ${EARMARK_OIDC_CLIENT_ID:-}
      EARMARK_OIDC_CLIENT_SECRET: ${EARMARK_OIDC_CLIENT_SECRET:-}
      EARMARK_OIDC_CONSOLE_URL: ${EARMARK_OIDC_CONSOLE_URL:-}
      EARMARK_OIDC_ROLES: ${EARMARK_OIDC_ROLES:-}
      EARMARK_OIDC_ROLES_CLAIM: ${EARMARK_OIDC_ROLES_CLAIM:-}
      EARMARK_OIDC_SCOPE: ${EARMARK_OIDC_SCOPE:-}
      EARMARK_OIDC_PROVIDER_NAME: ${EARMARK_OIDC_PROVIDER_NAME:-}
      EARMARK_OIDC_SESSION_HOURS: ${EARMARK_OIDC_SESSION_HOURS:-}
      EARMARK_OIDC_CALLS_PER_MINUTE: ${EARMARK_OIDC_CALLS_PER_MINUTE:-}
      EARMARK_QUEUE_LIMIT: ${EARMARK_QUEUE_LIMIT:-}
      EARMARK_LIVE_IDLE_SECONDS: ${EARMARK_LIVE_IDLE_SECONDS:-}
      EARMARK_MAX_LIVE_CALLS: ${EARMARK_MAX_LIVE_CALLS:-}
      EARMARK_TELEPHONY_ADAPTERS: ${EARMARK_TELEPHONY_ADAPTERS:-}
      EARMARK_AUDIOHOOK_CLIENT_SECRET: ${EARMARK_AUDIOHOOK_CLIENT_SECRET:-}
      # Loopback would be unreachable from outside the container. The files in deploy/ publish these listeners.
      EARMARK_AUDIOSOCKET_HOST: ${EARMARK_AUDIOSOCKET_HOST:-0.0.0.0}
      EARMARK_SIPREC_HOST: ${EARMARK_SIPREC_HOST:-0.0.0.0}
      EARMARK_AUDIOSOCKET_PORT: ${EARMARK_AUDIOSOCKET_PORT:-}
      EARMARK_SIPREC_PORT: ${EARMARK_SIPREC_PORT:-}
      EARMARK_SIPREC_TLS_PORT: ${EARMARK_SIPREC_TLS_PORT:-}
      EARMARK_SIPREC_RTP_PORTS: ${EARMARK_SIPREC_RTP_PORTS:-}
      EARMARK_SIPREC_PUBLIC_ADDRESS: ${EARMARK_SIPREC_PUBLIC_ADDRESS:-}
      EARMARK_SIPREC_TLS_CERTIFICATE: ${EARMARK_SIPREC_TLS_CERTIFICATE:-}
      EARMARK_SIPREC_TLS_KEY: ${EARMARK_SIPREC_TLS_KEY:-}
      EARMARK_SIPREC_TLS_CLIENT_CA: ${EARMARK_SIPREC_TLS_CLIENT_CA:-}
      EARMARK_SIPREC_ALLOWED_NETWORKS: ${EARMARK_SIPREC_ALLOWED_NETWORKS:-}
      EARMARK_SIPREC_USERNAME: ${EARMARK_SIPREC_USERNAME:-}
      EARMARK_SIPREC_PASSWORD: ${EARMARK_SIPREC_PASSWORD:-}
      EARMARK_SIPREC_RULES: ${EARMARK_SIPREC_RULES:-}
    ports:
      - ${EARMARK_PUBLISH:-127.0.0.1:8000}:8000
    healthcheck:
      <<: *health
      test: [CMD, earmark, health, --url, "http://127.0.0.1:8000"]

  worker:
    <<: *earmark
    command: [earmark, worker, --alive-file, /tmp/worker.alive]
    healthcheck:
      <<: *health
      test: [CMD, earmark, health, --alive-file, /tmp/worker.alive]

volumes:
  database:
  models:
