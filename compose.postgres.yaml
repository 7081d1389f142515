# Adds PostgreSQL, and runs two replicas of each agent. See docs/guides/compose.md.
#   docker compose -f compose.yaml -f compose.postgres.yaml up --wait

x-postgres-image: &postgres-image
  image: postgres:17
  pull_policy: missing

x-replicated: &replicated
  deploy: {replicas: 2}

services:
  prepare:
    volumes: [postgres-login:/data/postgres]

  # Writes a random password to each volume that has none. The mount point's name is the role's name.
  passwords:
    extends: {file: compose.yaml, service: keys}
    volumes: [postgres-login:/data/postgres]
    command:
      - sh
      - -ec
      - |
        cd /data
        for name in *; do
          [ -s "$$name/pgpass" ] && continue
          password=$$(python -c 'import secrets; print(secrets.token_hex(24))')
          (umask 077; echo "*:*:*:$$name:$$password" > "$$name/pgpass")
        done
        # The server runs as another user, so this file must be world-readable. No agent mounts its volume.
        cut -d: -f5 postgres/pgpass > postgres/password
        chmod 644 postgres/password

  postgres:
    <<: *postgres-image
    user: postgres
    command: postgres -c max_connections=300 -c log_parameter_max_length=0
    environment:
      POSTGRES_PASSWORD_FILE: /login/password
    volumes: [postgres:/var/lib/postgresql/data, "postgres-login:/login:ro"]
    read_only: true
    tmpfs: [/tmp, "/run/postgresql:mode=1777"]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    restart: unless-stopped
    healthcheck:
      # Over TCP, because the image initializes on a temporary server that has only a Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 2s
      start_period: 60s
    depends_on:
      passwords: {condition: service_completed_successfully}

  # Creates a role for the broker and each agent, and a database that no other role may connect to.
  roles:
    <<: *postgres-image
    extends: {file: compose.yaml, service: keys}
    user: "10001:10001"
    network_mode: !reset null
    volumes: [postgres-login:/data/postgres]
    environment: {PGHOST: postgres, PGUSER: postgres, PGPASSFILE: /data/postgres/pgpass}
    command:
      - sh
      - -ec
      - |
        cd /data
        for name in *; do
          [ "$$name" = postgres ] && continue
          psql --quiet --set ON_ERROR_STOP=1 --set "name=$$name" <<SQL
        SET log_min_error_statement = panic;
        SELECT format('CREATE ROLE %I', :'name') WHERE :'name' NOT IN (SELECT rolname FROM pg_roles) \gexec
        SELECT format('CREATE DATABASE %I OWNER %1\$$I', :'name') WHERE :'name' NOT IN (SELECT datname FROM pg_database) \gexec
        REVOKE ALL ON DATABASE :"name" FROM PUBLIC;
        ALTER ROLE :"name" LOGIN PASSWORD '$$(cut -d: -f5 "$$name/pgpass" | tr -cd 0-9a-f)';
        SQL
        done
    depends_on:
      postgres: {condition: service_healthy}

  broker:
    environment: {DEPUTE_DATABASE: "postgresql://broker@postgres/broker", PGPASSFILE: /data/broker/pgpass}
    depends_on:
      roles: {condition: service_completed_successfully}

  currency:
    <<: *replicated
    environment: {DEPUTE_DATABASE: "postgresql://currency@postgres/currency", PGPASSFILE: /data/currency/pgpass}

  clock:
    <<: *replicated
    environment: {DEPUTE_DATABASE: "postgresql://clock@postgres/clock", PGPASSFILE: /data/clock/pgpass}

  library:
    <<: *replicated
    environment: {DEPUTE_DATABASE: "postgresql://library@postgres/library", PGPASSFILE: /data/library/pgpass}

  ledger:
    <<: *replicated
    environment: {DEPUTE_DATABASE: "postgresql://ledger@postgres/ledger", PGPASSFILE: /data/ledger/pgpass}

  mailer:
    <<: *replicated
    environment: {DEPUTE_DATABASE: "postgresql://mailer@postgres/mailer", PGPASSFILE: /data/mailer/pgpass}

  expenses:
    <<: *replicated
    environment: {DEPUTE_DATABASE: "postgresql://expenses@postgres/expenses", PGPASSFILE: /data/expenses/pgpass}

  assistant:
    <<: *replicated
    environment: {DEPUTE_DATABASE: "postgresql://assistant@postgres/assistant", PGPASSFILE: /data/assistant/pgpass}

volumes:
  postgres:
  postgres-login:
