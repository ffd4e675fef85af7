-- 'owner' or 'tenant'. A task's is changed here alone, because any node may be writing its record.
ALTER TABLE tasks ADD visibility TEXT NOT NULL DEFAULT 'owner';
CREATE INDEX shared_tasks ON tasks (tenant, id) WHERE visibility = 'tenant';

ALTER TABLE sandboxes ADD visibility TEXT NOT NULL DEFAULT 'owner';

-- Until this format, only admins could make secrets.
ALTER TABLE secrets ADD visibility TEXT NOT NULL DEFAULT 'tenant';
ALTER TABLE secrets ADD is_made_by_admin BIGINT NOT NULL DEFAULT 1;

-- What an admin imported from a registry stays shared under any name. Only the audit log knows the role.
UPDATE images SET record = '{"visibility":"tenant",' || substr(record, 2) WHERE EXISTS (
    SELECT 1 FROM audit WHERE action = 'image.named' AND audit.tenant = images.tenant
    AND (entry LIKE '%"role":"admin"%' OR entry LIKE '%"role":"operator"%') AND entry LIKE '%"origin":"registry"%'
    AND entry LIKE '%"subject":"' || images.name || '"%' AND entry LIKE '%"digest":"' || images.digest || '"%'
);
