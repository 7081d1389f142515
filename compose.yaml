# The broker and seven agents, as one service each. See docs/guides/compose.md.
name: depute

x-container: &container
  image: depute:local
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-server: &server
  <<: *container
  restart: unless-stopped
  environment: &server-environment
    # Read from the shell or from .env. See docs/guides/operating.md.
    DEPUTE_LOG_FORMAT:
    DEPUTE_LOG_LEVEL:
    DEPUTE_METRICS_PORT:
    OTEL_EXPORTER_OTLP_ENDPOINT:
    OTEL_EXPORTER_OTLP_TRACES_ENDPOINT:
    OTEL_EXPORTER_OTLP_PROTOCOL:
    OTEL_EXPORTER_OTLP_HEADERS:
    OTEL_EXPORTER_OTLP_TIMEOUT:
    OTEL_RESOURCE_ATTRIBUTES:
    OTEL_SDK_DISABLED:
    OTEL_TRACES_EXPORTER:
    OTEL_TRACES_SAMPLER:
    OTEL_TRACES_SAMPLER_ARG:
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - from http.client import HTTPConnection; c = HTTPConnection("127.0.0.1", 8000); c.request("GET", "/healthz"); exit(c.getresponse().status != 200)
    interval: 5s
    timeout: 5s
    start_period: 60s

x-agent: &agent
  <<: *server
  environment: &agent-environment
    <<: *server-environment
    DEPUTE_BROKER: http://broker:8000
  depends_on:
    broker: {condition: service_healthy}

x-every-volume: &every-volume
  - broker:/data/broker
  - currency:/data/currency
  - clock:/data/clock
  - library:/data/library
  - ledger:/data/ledger
  - mailer:/data/mailer
  - expenses:/data/expenses
  - assistant:/data/assistant

services:
  # Root owns a new volume unless the image has its mount point, and the image does not know the agents' names.
  prepare:
    <<: *container
    build: .
    pull_policy: build
    user: "0:0"
    cap_add: [CHOWN]
    network_mode: none
    command: [sh, -c, "chown 10001:10001 /data/*"]
    volumes: *every-volume

  # Creates the missing keys of the broker and the agents.
  keys:
    <<: *container
    network_mode: none
    command: depute keys issue currency clock library ledger mailer expenses assistant
    volumes: *every-volume
    depends_on:
      prepare: {condition: service_completed_successfully}

  broker:
    <<: *server
    command: depute broker
    ports: ["127.0.0.1:${DEPUTE_PORT:-8000}:8000"]
    volumes: [broker:/data/broker]
    depends_on:
      keys: {condition: service_completed_successfully}

  currency:
    <<: *agent
    command: depute serve agents/currency.py --public-url http://currency:8000
    volumes: [currency:/data/currency]

  clock:
    <<: *agent
    command: depute serve agents/clock.py --public-url http://clock:8000
    volumes: [clock:/data/clock]

  library:
    <<: *agent
    command: depute serve agents/library.py --public-url http://library:8000
    volumes: [library:/data/library]

  ledger:
    <<: *agent
    command: depute serve agents/ledger.py --public-url http://ledger:8000
    volumes: [ledger:/data/ledger]

  mailer:
    <<: *agent
    command: depute serve agents/mailer.py --public-url http://mailer:8000
    volumes: [mailer:/data/mailer]
    environment:
      <<: *agent-environment
      # Read from the shell or from .env. With no SMTP host, mail goes to a Maildir in the volume.
      MAILER_DOMAIN:
      MAILER_SENDER:
      MAILER_SMTP_HOST:
      MAILER_SMTP_PORT:
      MAILER_SMTP_SECURITY:
      MAILER_SMTP_USER:
      MAILER_SMTP_PASSWORD:

  expenses:
    <<: *agent
    command: depute serve agents/expenses.py --public-url http://expenses:8000
    volumes: [expenses:/data/expenses]

  assistant:
    <<: *agent
    command: depute serve agents/assistant.py --public-url http://assistant:8000
    volumes: [assistant:/data/assistant]
    environment:
      <<: *agent-environment
      # Read from the shell or from .env. With no model, the chooser decides. See docs/guides/asking.md.
      DEPUTE_MODEL:
      DEPUTE_MODEL_URL:
      DEPUTE_PROVIDER_TOOLS:
      DEPUTE_MAX_TURNS:
      DEPUTE_MAX_TOKENS:
      OPENAI_API_KEY:
      ANTHROPIC_API_KEY:
      GOOGLE_API_KEY:

volumes:
  broker:
  currency:
  clock:
  library:
  ledger:
  mailer:
  expenses:
  assistant:
