-- How many transactions each connection has committed, so that a commit whose reply was lost can be looked up.
-- A transaction's id cannot serve: after a crash or a failover, PostgreSQL may give it to another.
CREATE TABLE commit_counts (
    connection TEXT PRIMARY KEY,
    commits BIGINT NOT NULL,
    used_at BIGINT NOT NULL
) WITH (fillfactor = 10);
