-- Whose the latest changes were. `number` is the count in access_changes after the change.
-- An earlier release raises that count without adding a row here.
CREATE TABLE access_change_log (
    number BIGINT PRIMARY KEY,
    -- No reference: a tenant's deletion is a change too.
    tenant TEXT NOT NULL
);
