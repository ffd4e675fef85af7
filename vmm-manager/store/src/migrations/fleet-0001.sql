-- What only a fleet has. Leases and the queue go by the database's clock, so the nodes' need not agree.
CREATE FUNCTION now_ms() RETURNS BIGINT LANGUAGE sql VOLATILE
    AS 'SELECT CAST(1000 * date_part(''epoch'', clock_timestamp()) AS BIGINT)';

-- What all nodes must agree on, and when a chore for any one of them is next due.
CREATE TABLE fleet_settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

ALTER TABLE nodes
    ADD name TEXT NOT NULL DEFAULT '',
    ADD address TEXT NOT NULL DEFAULT '',
    -- Hex of the DER. Its key is in the node's memory alone.
    ADD certificate TEXT NOT NULL DEFAULT '',
    ADD boot TEXT NOT NULL DEFAULT '',
    -- Raised by each start. A write under an earlier term is refused.
    ADD term BIGINT NOT NULL DEFAULT 0,
    -- Since the last that went through. From the second on, they do not extend the lease.
    ADD unfinished_starts BIGINT NOT NULL DEFAULT 1,
    ADD seen_at BIGINT NOT NULL DEFAULT 0,
    ADD lease_until BIGINT NOT NULL DEFAULT 0,
    ADD is_down BIGINT NOT NULL DEFAULT 1,
    ADD is_drained BIGINT NOT NULL DEFAULT 0,
    -- The keys of the shapes that it could start from a pool.
    ADD warm TEXT NOT NULL DEFAULT '',
    -- JSON: what it says of itself.
    ADD report TEXT NOT NULL DEFAULT '{}';

-- They outlast their nodes, as receipts do.
CREATE TABLE receipt_keys (
    id TEXT PRIMARY KEY,
    pem TEXT NOT NULL
);

-- One for each task that is not done, and each sandbox that is queued or running.
CREATE TABLE places (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    -- NULL while it is in the queue. The task's own row then has ''.
    node TEXT,
    -- Who hears when it leaves the queue.
    origin TEXT NOT NULL,
    -- The same for one tenant's tasks of one shape.
    line TEXT NOT NULL,
    -- JSON.
    shape TEXT NOT NULL,
    -- Of its plan. A node leaves what it could not fully understand.
    format BIGINT NOT NULL,
    cpus BIGINT NOT NULL,
    memory_mib BIGINT NOT NULL,
    input_bytes BIGINT NOT NULL,
    -- Until then, only a node that is warm for it takes it.
    cold_after BIGINT NOT NULL,
    -- It counts against its tenant's quotas.
    is_seated BIGINT NOT NULL,
    -- It can go back into the queue.
    is_movable BIGINT NOT NULL,
    -- Its node was lost, and `node` has it only to say so.
    is_forsaken BIGINT NOT NULL DEFAULT 0
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
CREATE INDEX places_in_line ON places (line, id) WHERE node IS NULL;
CREATE INDEX places_by_node ON places (node, id) WHERE node IS NOT NULL;

-- An upload stays in the bucket for as long as a task needs it, even once it is deleted.
CREATE TABLE held_uploads (
    place TEXT NOT NULL REFERENCES places (id) ON DELETE CASCADE,
    upload TEXT NOT NULL,
    tenant TEXT NOT NULL,
    size_bytes BIGINT NOT NULL,
    PRIMARY KEY (place, upload)
);
CREATE INDEX held_uploads_by_upload ON held_uploads (upload);
CREATE INDEX held_uploads_by_tenant ON held_uploads (tenant);

-- The sums of a tenant's places. A transaction locks this row last.
CREATE TABLE holdings (
    tenant TEXT PRIMARY KEY REFERENCES tenants (name) ON DELETE CASCADE,
    seats BIGINT NOT NULL DEFAULT 0,
    cpus BIGINT NOT NULL DEFAULT 0,
    memory_mib BIGINT NOT NULL DEFAULT 0,
    waiting BIGINT NOT NULL DEFAULT 0,
    input_bytes BIGINT NOT NULL DEFAULT 0,
    last_served BIGINT NOT NULL DEFAULT 0
) WITH (fillfactor = 10);
CREATE SEQUENCE turns;

CREATE INDEX tasks_to_cancel ON tasks (node, id) WHERE cancel_requested = 1 AND ended_at IS NULL;

-- The time, in microseconds, up to which a tenant's requests have used up its rate.
CREATE UNLOGGED TABLE rates (
    tenant TEXT PRIMARY KEY,
    used_until BIGINT NOT NULL
);

-- The order of entries across nodes.
ALTER TABLE audit ADD position BIGINT GENERATED ALWAYS AS IDENTITY;
CREATE UNIQUE INDEX audit_in_order ON audit (position);
CREATE INDEX audit_in_order_by_tenant ON audit (tenant, position);
CREATE INDEX audit_in_order_by_action ON audit (action, position);

CREATE INDEX images_by_digest_alone ON images (digest);

-- Each node keeps its own catalog the same as this.
CREATE TABLE catalog (
    name TEXT PRIMARY KEY,
    -- JSON. NULL for a name that was removed, so that a node which was away does not bring it back.
    record TEXT,
    digest TEXT,
    revision BIGINT NOT NULL
);

CREATE TABLE imports (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    owner TEXT NOT NULL,
    -- An import does not outlast its daemon.
    node TEXT NOT NULL,
    term BIGINT NOT NULL,
    idempotency_key TEXT,
    request_sha256 TEXT,
    ended_at BIGINT,
    -- JSON, as at its start or its end.
    record TEXT NOT NULL
);
CREATE INDEX imports_by_tenant ON imports (tenant, id);
CREATE UNIQUE INDEX imports_by_idempotency_key ON imports (tenant, owner, idempotency_key)
    WHERE idempotency_key IS NOT NULL;
