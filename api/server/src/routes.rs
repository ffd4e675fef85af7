//! Every route. The router and the OpenAPI document are both made from these lists.

use embercell_store::audit::Entry;
use embercell_types::image::{Import, ImportRequest, NamedImage, Pruned};
use embercell_types::node::Node;
use embercell_types::receipt::Envelope;
use embercell_types::record::{Page, Task, Upload};
use embercell_types::request::TaskRequest;
use embercell_types::tenancy::{Key, KeyRequest, NewKey, Secret, SecretRequest, Tenant, TenantRequest};
use embercell_types::usage::TenantUsage;
use embercell_types::visibility::VisibilityRequest;
use embercell_vmm_manager::egress::check::{CheckRequest, Explanation};
use embercell_vmm_manager::task::Status;

use crate::operation::Content::{Bytes, Events, Metrics, Nothing};
use crate::operation::Parameter::{
    self, Flag, Id, IdempotencyKey, Labels, LastEventId, Number, States, Text, Time, Wait,
};
use crate::operation::Verb::{Delete, Get, Patch, Post, Put};
use crate::operation::{Operation, json};
use crate::{
    audit, egress, events, health, images, keys, nodes, output, receipts, sandboxes, secrets, tasks, tenants,
    uploads,
};

const TENANT: Parameter = Text("tenant");
const OWNER: Parameter = Text("owner");
const FILTERS: &[Parameter] = &[Labels, States, TENANT, OWNER];
const READING: &[Parameter] = &[Number("offset"), Flag("follow"), Number("attempt")];
const SHELF: &[Parameter] = &[Flag("catalog"), TENANT];

/// These need no key.
pub fn open() -> Vec<Operation> {
    vec![
        Operation::new("check_health", Get, "/healthz", health::up)
            .does("Check that the process is up")
            .answers(200, json::<health::Health>()),
        Operation::new("check_readiness", Get, "/readyz", health::ready)
            .does("Check that it can take tasks")
            .answers(200, json::<health::Health>()),
    ]
}

pub fn guarded() -> Vec<Operation> {
    [
        of_tasks(),
        of_streams_and_files(),
        sandboxes::operations(),
        of_images(),
        of_accounts(),
        of_egress(),
        of_oversight(),
        of_nodes(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn of_tasks() -> Vec<Operation> {
    vec![
        Operation::new("create_task", Post, "/v1/tasks", tasks::create)
            .does("Run a command in a fresh sandbox")
            .takes(&[IdempotencyKey])
            .reads(json::<TaskRequest>())
            .waits_for(json::<Task>()),
        Operation::new("list_tasks", Get, "/v1/tasks", tasks::list)
            .does("List tasks, newest first")
            .takes(FILTERS)
            .lists(json::<Page<Task>>()),
        Operation::new("cancel_tasks", Post, "/v1/tasks/cancel", tasks::cancel_matching)
            .does("Stop every task that matches the filters, of which one is required")
            .takes(FILTERS)
            .answers(200, json::<tasks::Cancelled>()),
        Operation::new("get_task", Get, "/v1/tasks/{id}", tasks::show)
            .does("Show a task, as soon as it is done or the wait is over")
            .takes(&[Wait])
            .answers(200, json::<Task>()),
        Operation::new("set_task_visibility", Patch, "/v1/tasks/{id}", tasks::set_visibility)
            .does("Share a task with its tenant, or make it private")
            .reads(json::<VisibilityRequest>())
            .answers(200, json::<Task>()),
        Operation::new("delete_task", Delete, "/v1/tasks/{id}", tasks::forget)
            .does("Forget a task that is done")
            .answers(204, Nothing),
        Operation::new("cancel_task", Post, "/v1/tasks/{id}/cancel", tasks::cancel)
            .does("Stop a task")
            .waits_for(json::<Task>()),
    ]
}

fn of_streams_and_files() -> Vec<Operation> {
    vec![
        Operation::new("write_stdin", Post, "/v1/tasks/{id}/stdin", tasks::write_stdin)
            .does("Append to the input of a task with stdin_open")
            .takes(&[Number("offset"), Flag("close")])
            .reads(Bytes)
            .answers(200, json::<tasks::Fed>()),
        Operation::new("read_stdout", Get, "/v1/tasks/{id}/stdout", output::stdout)
            .does("Read a task's standard output")
            .takes(READING)
            .answers(200, Bytes),
        Operation::new("read_stderr", Get, "/v1/tasks/{id}/stderr", output::stderr)
            .does("Read a task's standard error")
            .takes(READING)
            .answers(200, Bytes),
        Operation::new("read_artifact", Get, "/v1/tasks/{id}/artifacts/{*path}", output::artifact)
            .does("Read a file that was collected")
            .answers(200, Bytes),
        Operation::new("follow_events", Get, "/v1/tasks/{id}/events", events::follow)
            .does("Follow a task as server-sent events")
            .takes(&[LastEventId])
            .answers(200, Events)
            .answers(204, Nothing),
        Operation::new("create_upload", Post, "/v1/uploads", uploads::create)
            .does("Store a big input, for a task or an import to name")
            .takes(&[IdempotencyKey])
            .reads(Bytes)
            .answers(201, json::<Upload>()),
        Operation::new("list_uploads", Get, "/v1/uploads", uploads::list)
            .does("List uploads, newest first")
            .lists(json::<Page<Upload>>()),
        Operation::new("delete_upload", Delete, "/v1/uploads/{id}", uploads::remove)
            .does("Remove an upload")
            .answers(204, Nothing),
    ]
}

fn of_images() -> Vec<Operation> {
    vec![
        Operation::new("import_image", Post, "/v1/images", images::import)
            .does("Import or build an image")
            .takes(&[IdempotencyKey])
            .reads(json::<ImportRequest>())
            .waits_for(json::<Import>()),
        Operation::new("list_images", Get, "/v1/images", images::list)
            .does("List the catalog's images, and then the tenants'")
            .takes(SHELF)
            .lists(json::<Page<NamedImage>>()),
        Operation::new("get_image", Get, "/v1/images/{*name}", images::show)
            .does("Show an image")
            .takes(SHELF)
            .takes(&[OWNER])
            .answers(200, json::<NamedImage>()),
        Operation::new("set_image_visibility", Patch, "/v1/images/{*name}", images::set_visibility)
            .does("Share an image with its tenant, or make it private")
            .takes(SHELF)
            .takes(&[OWNER])
            .reads(json::<VisibilityRequest>())
            .answers(200, json::<NamedImage>()),
        Operation::new("delete_image", Delete, "/v1/images/{*name}", images::remove)
            .does("Remove an image's name")
            .takes(SHELF)
            .takes(&[OWNER])
            .answers(204, Nothing),
        Operation::new("prune_images", Post, "/v1/images/prune", images::prune)
            .does("Remove the images that tasks pulled")
            .takes(SHELF)
            .answers(200, json::<Pruned>()),
        Operation::new("list_imports", Get, "/v1/imports", images::list_imports)
            .does("List imports, newest first")
            .lists(json::<Page<Import>>()),
        Operation::new("get_import", Get, "/v1/imports/{id}", images::show_import)
            .does("Show an import, as soon as it is done or the wait is over")
            .takes(&[Wait])
            .answers(200, json::<Import>()),
        Operation::new("cancel_import", Post, "/v1/imports/{id}/cancel", images::cancel_import)
            .does("Stop an import")
            .waits_for(json::<Import>()),
    ]
}

fn of_accounts() -> Vec<Operation> {
    vec![
        Operation::new("create_key", Post, "/v1/keys", keys::create)
            .does("Make a key, and show it this once")
            .reads(json::<KeyRequest>())
            .answers(201, json::<NewKey>()),
        Operation::new("list_keys", Get, "/v1/keys", keys::list)
            .does("List keys, newest first")
            .takes(&[TENANT])
            .lists(json::<Page<Key>>()),
        Operation::new("get_key", Get, "/v1/keys/{id}", keys::show)
            .does("Show a key")
            .answers(200, json::<Key>()),
        Operation::new("revoke_key", Delete, "/v1/keys/{id}", keys::revoke)
            .does("Revoke a key, and end its open requests")
            .answers(200, json::<Key>()),
        Operation::new("create_tenant", Post, "/v1/tenants", tenants::create)
            .does("Make a tenant")
            .reads(json::<TenantRequest>())
            .answers(201, json::<Tenant>()),
        Operation::new("list_tenants", Get, "/v1/tenants", tenants::list)
            .does("List tenants")
            .lists(json::<Page<Tenant>>()),
        Operation::new("get_tenant", Get, "/v1/tenants/{name}", tenants::show)
            .does("Show a tenant")
            .answers(200, json::<Tenant>()),
        Operation::new("update_tenant", Patch, "/v1/tenants/{name}", tenants::update)
            .does("Change the settings that are named; null unsets one")
            .reads(json::<TenantRequest>())
            .answers(200, json::<Tenant>()),
        Operation::new("delete_tenant", Delete, "/v1/tenants/{name}", tenants::remove)
            .does("Delete a tenant that has no tasks, sandboxes, snapshots, uploads or images")
            .answers(204, Nothing),
    ]
}

fn of_egress() -> Vec<Operation> {
    vec![
        Operation::new("create_secret", Post, "/v1/secrets", secrets::create)
            .does("Store a secret, which no route returns")
            .takes(&[TENANT])
            .reads(json::<SecretRequest>())
            .answers(201, json::<Secret>()),
        Operation::new("list_secrets", Get, "/v1/secrets", secrets::list)
            .does("List secrets")
            .takes(&[TENANT])
            .lists(json::<Page<Secret>>()),
        Operation::new("get_secret", Get, "/v1/secrets/{name}", secrets::show)
            .does("Show all of a secret but its value")
            .takes(&[TENANT, OWNER])
            .answers(200, json::<Secret>()),
        Operation::new("replace_secret", Put, "/v1/secrets/{name}", secrets::replace)
            .does("Replace a secret as a whole")
            .takes(&[TENANT, OWNER])
            .reads(json::<SecretRequest>())
            .answers(200, json::<Secret>()),
        Operation::new("set_secret_visibility", Patch, "/v1/secrets/{name}", secrets::set_visibility)
            .does("Share a secret with its tenant, or make it private")
            .takes(&[TENANT, OWNER])
            .reads(json::<VisibilityRequest>())
            .answers(200, json::<Secret>()),
        Operation::new("delete_secret", Delete, "/v1/secrets/{name}", secrets::remove)
            .does("Delete a secret")
            .takes(&[TENANT, OWNER])
            .answers(204, Nothing),
        Operation::new("check_egress", Post, "/v1/egress/check", egress::check)
            .does("Explain what would become of a connection")
            .reads(json::<CheckRequest>())
            .answers(200, json::<Explanation>()),
    ]
}

fn of_oversight() -> Vec<Operation> {
    vec![
        Operation::new("get_receipt", Get, "/v1/tasks/{id}/receipt", receipts::show)
            .does("Fetch a task's signed receipt")
            .answers(200, json::<Envelope>()),
        Operation::new("list_receipt_keys", Get, "/v1/receipt-keys", receipts::keys)
            .does("List the public keys that check receipts")
            .lists(json::<Page<receipts::ReceiptKey>>()),
        Operation::new("list_audit_entries", Get, "/v1/audit", audit::list)
            .does("Read the audit log, newest first")
            .takes(&[TENANT, Text("action"), Id("node"), Time("since"), Flag("oldest_first")])
            .lists(json::<Page<Entry>>()),
        Operation::new("get_usage", Get, "/v1/tenants/{name}/usage", tenants::usage)
            .does("Add up what a tenant's tasks have used")
            .takes(&[Time("since"), Time("until")])
            .answers(200, json::<TenantUsage>()),
        Operation::new("get_status", Get, "/v1/status", health::status)
            .does("Show the tiers, the pools and the queue")
            .answers(200, json::<Status>()),
        Operation::new("get_metrics", Get, "/metrics", health::metrics)
            .does("Read the metrics, for Prometheus")
            .answers(200, Metrics),
    ]
}

fn of_nodes() -> Vec<Operation> {
    vec![
        Operation::new("list_nodes", Get, "/v1/nodes", nodes::list)
            .does("List a fleet's nodes; a single host has none")
            .lists(json::<Page<Node>>()),
        Operation::new("get_node", Get, "/v1/nodes/{id}", nodes::show)
            .does("Show a node")
            .answers(200, json::<Node>()),
        Operation::new("drain_node", Post, "/v1/nodes/{id}/drain", nodes::drain)
            .does("Give a node no new work")
            .answers(200, json::<Node>()),
        Operation::new("resume_node", Post, "/v1/nodes/{id}/resume", nodes::resume)
            .does("Give a drained node work again")
            .answers(200, json::<Node>()),
        Operation::new("delete_node", Delete, "/v1/nodes/{id}", nodes::remove)
            .does("Forget a node that is down for good, with its paused sandboxes and its snapshots")
            .answers(204, Nothing),
    ]
}
