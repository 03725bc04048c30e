# Kafka, two workers, a learner, and a replay that feeds them. See docs/guides/operations.md.
name: nextclick

x-nextclick: &nextclick
  build: .
  depends_on:
    kafka:
      condition: service_healthy

x-role: &role
  <<: *nextclick
  restart: unless-stopped
  stop_grace_period: 30s
  environment:
    # Inside a container the server listens beyond loopback, which it refuses to do without a token.
    NEXTCLICK_TOKEN: ${NEXTCLICK_TOKEN:?set it to a long random secret, which guards the API and the dashboard}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
    start_period: 1m

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 10s
      timeout: 30s
      start_period: 1m

  # One service per worker: with a port range, a restarted worker may get another port.
  worker-1: &worker
    <<: *role
    command: [run, --kafka, "kafka:19092", --role, worker, --device, cpu, --host, 0.0.0.0, --port, "8000"]
    ports: ["127.0.0.1:8001:8000"]
    volumes: ["cache:/cache"]

  worker-2:
    <<: *worker
    ports: ["127.0.0.1:8002:8000"]

  learner:
    <<: *role
    command: [run, --kafka, "kafka:19092", --role, learner, --state, /state, --host, 0.0.0.0, --port, "8000"]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["state:/state", "cache:/cache"]

  # docker compose --profile gpu up --scale learner=0
  learner-gpu:
    <<: *role
    profiles: [gpu]
    command:
      [run, --kafka, "kafka:19092", --role, learner, --state, /state, --device, cuda, --host, 0.0.0.0, --port, "8000"]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["state:/state", "cache:/cache"]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

  # A synthetic shop with a planted drift. For your own clicks, see docs/guides/operations.md.
  replay:
    <<: *nextclick
    command: [feed, --kafka, "kafka:19092", --sessions, "${SESSIONS:-20000}", --speed, "${SPEED:-3000}"]

volumes:
  kafka:
  state:
  cache:
