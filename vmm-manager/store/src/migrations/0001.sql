-- Plain SQL that PostgreSQL reads as SQLite does. Times are milliseconds since 1970.

-- One row: the identity of the host that owns this database.
CREATE TABLE nodes (
    id TEXT PRIMARY KEY
);

-- One row, raised whenever a key is revoked or a tenant or a secret changes.
CREATE TABLE access_changes (
    count BIGINT NOT NULL
);
INSERT INTO access_changes VALUES (0);

CREATE TABLE tenants (
    name TEXT PRIMARY KEY,
    -- JSON.
    settings TEXT NOT NULL,
    -- The sum of its tasks' stored_bytes.
    task_bytes BIGINT NOT NULL DEFAULT 0,
    created_at BIGINT NOT NULL
);

CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants (name) ON DELETE CASCADE,
    owner TEXT NOT NULL,
    role TEXT NOT NULL,
    tier_floor TEXT NOT NULL,
    secret_sha256 TEXT NOT NULL UNIQUE,
    created_at BIGINT NOT NULL,
    expires_at BIGINT,
    revoked_at BIGINT
);

CREATE TABLE secrets (
    tenant TEXT NOT NULL REFERENCES tenants (name) ON DELETE CASCADE,
    name TEXT NOT NULL,
    owner TEXT NOT NULL,
    -- JSON.
    hosts TEXT NOT NULL,
    header TEXT NOT NULL,
    sealed TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    PRIMARY KEY (tenant, name)
);

CREATE TABLE tasks (
    -- A version 7 UUID, so ids sort by age.
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants (name),
    owner TEXT NOT NULL,
    node TEXT NOT NULL,
    state TEXT NOT NULL,
    cancel_requested BIGINT NOT NULL DEFAULT 0,
    ended_at BIGINT,
    -- Zero until the task is done.
    stored_bytes BIGINT NOT NULL DEFAULT 0,
    idempotency_key TEXT,
    request_sha256 TEXT,
    -- JSON: what admission decided, until the task is done; and the task as callers see it.
    plan TEXT,
    record TEXT NOT NULL,
    -- JSON: the DSSE envelope, once the task is done.
    receipt TEXT
);
CREATE INDEX tasks_by_end ON tasks (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX tasks_by_owner ON tasks (tenant, owner, id);
CREATE INDEX tasks_by_tenant ON tasks (tenant, id);
CREATE INDEX tasks_by_state ON tasks (state, id);
CREATE INDEX tasks_by_tenant_state ON tasks (tenant, state, id);
CREATE INDEX tasks_by_owner_state ON tasks (tenant, owner, state, id);
CREATE UNIQUE INDEX tasks_by_idempotency_key ON tasks (tenant, owner, idempotency_key)
    WHERE idempotency_key IS NOT NULL;

CREATE TABLE task_labels (
    task TEXT NOT NULL REFERENCES tasks (id) ON DELETE CASCADE,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (task, name)
);
CREATE INDEX task_labels_by_value ON task_labels (name, value, task);

CREATE TABLE uploads (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants (name),
    owner TEXT NOT NULL,
    node TEXT NOT NULL,
    idempotency_key TEXT,
    size_bytes BIGINT NOT NULL,
    sha256 TEXT NOT NULL,
    expires_at BIGINT NOT NULL
);
CREATE INDEX uploads_by_tenant ON uploads (tenant);
CREATE UNIQUE INDEX uploads_by_idempotency_key ON uploads (tenant, owner, idempotency_key)
    WHERE idempotency_key IS NOT NULL;

-- What tenants brought. The catalog's names are files, beside its images.
CREATE TABLE images (
    tenant TEXT NOT NULL REFERENCES tenants (name),
    name TEXT NOT NULL,
    digest TEXT NOT NULL,
    stored_bytes BIGINT NOT NULL,
    -- JSON: the image as callers see it.
    record TEXT NOT NULL,
    PRIMARY KEY (tenant, name)
);
CREATE INDEX images_by_digest ON images (tenant, digest);

CREATE TABLE audit (
    node TEXT NOT NULL,
    number BIGINT NOT NULL,
    time BIGINT NOT NULL,
    -- No reference: entries outlast their tenant.
    tenant TEXT,
    action TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    -- JSON: the entry as callers see it.
    entry TEXT NOT NULL,
    PRIMARY KEY (node, number)
);
CREATE INDEX audit_by_tenant ON audit (tenant, node, number);
CREATE INDEX audit_by_action ON audit (action, node, number);

CREATE TABLE usage (
    tenant TEXT NOT NULL REFERENCES tenants (name) ON DELETE CASCADE,
    -- Its start.
    hour BIGINT NOT NULL,
    tasks BIGINT NOT NULL,
    run_ms BIGINT NOT NULL,
    cpu_ms BIGINT NOT NULL,
    reserved_memory_mib_ms BIGINT NOT NULL,
    peak_memory_mib_ms BIGINT NOT NULL,
    input_bytes BIGINT NOT NULL,
    output_bytes BIGINT NOT NULL,
    artifact_bytes BIGINT NOT NULL,
    egress_sent_bytes BIGINT NOT NULL,
    egress_received_bytes BIGINT NOT NULL,
    PRIMARY KEY (tenant, hour)
);
