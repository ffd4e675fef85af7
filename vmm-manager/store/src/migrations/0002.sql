CREATE TABLE sandboxes (
    -- A version 7 UUID, so ids sort by age.
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants (name),
    owner TEXT NOT NULL,
    node TEXT NOT NULL,
    state TEXT NOT NULL,
    ended_at BIGINT,
    -- Its saved state and its commands' output, as they were at its last change of state.
    stored_bytes BIGINT NOT NULL,
    idempotency_key TEXT,
    request_sha256 TEXT,
    -- JSON: what admission decided, and the sandbox as callers see it.
    charter TEXT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX sandboxes_by_end ON sandboxes (ended_at);
CREATE INDEX sandboxes_by_owner ON sandboxes (tenant, owner, id);
CREATE INDEX sandboxes_by_tenant ON sandboxes (tenant, id, stored_bytes);
CREATE INDEX sandboxes_by_state ON sandboxes (tenant, state, id);
CREATE UNIQUE INDEX sandboxes_by_idempotency_key ON sandboxes (tenant, owner, idempotency_key)
    WHERE idempotency_key IS NOT NULL;

CREATE TABLE sandbox_labels (
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (sandbox, name)
);

CREATE TABLE snapshots (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants (name),
    node TEXT NOT NULL,
    name TEXT,
    stored_bytes BIGINT NOT NULL,
    -- JSON, as for sandboxes.
    charter TEXT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX snapshots_by_tenant ON snapshots (tenant, id, stored_bytes);
CREATE UNIQUE INDEX snapshots_by_name ON snapshots (tenant, name) WHERE name IS NOT NULL;
