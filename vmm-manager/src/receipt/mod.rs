//! A signed statement of what ran, and what came of it. `docs/receipts.md` describes it.

mod envelope;

use std::collections::BTreeMap;

use embercell_types::record::Task;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::envelope::{Invalid, PublicKey, Signer};

const IN_TOTO: &str = "https://in-toto.io/Statement/v1";
/// Within one version, the predicate only gains fields.
const PREDICATE_TYPE: &str = "urn:embercell:receipt:v1";
/// Before an artifact's path, in its subject's name.
pub const ARTIFACT_PREFIX: &str = "artifacts/";

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Statement {
    #[serde(rename = "_type")]
    kind: String,
    pub subject: Vec<Subject>,
    predicate_type: String,
    pub predicate: Value,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Subject {
    pub name: String,
    pub digest: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Hashed {
    pub sha256: String,
    pub size_bytes: u64,
}

/// What a receipt says that a task's record does not.
pub struct Evidence {
    pub node: String,
    pub workdir: String,
    /// A value could be guessed from its hash.
    pub env_names: Vec<String>,
    pub files: Vec<Value>,
    pub stdin: Hashed,
    pub stdout: Hashed,
    pub stderr: Hashed,
}

impl Statement {
    /// The fields are spelled out, so that a change to the API cannot change what is signed unnoticed.
    pub fn of(task: &Task, evidence: Evidence) -> Self {
        let Evidence { node, workdir, env_names, files, stdin, stdout, stderr } = evidence;
        let streams = [("stdout".to_owned(), stdout.sha256), ("stderr".to_owned(), stderr.sha256)];
        let artifacts = task
            .artifacts
            .iter()
            .map(|file| (format!("{ARTIFACT_PREFIX}{}", file.path), file.sha256.clone()));
        let subject = |(name, sha256)| Subject { name, digest: [("sha256".into(), sha256)].into() };
        let (isolation, ledger) = (&task.isolation, &task.egress.ledger);
        let predicate = json!({
            "task": {
                "id": task.id, "tenant": task.tenant, "owner": task.owner, "labels": task.labels,
                "attempt": task.attempt, "state": task.state, "error": task.error.as_ref().map(|error| &error.code),
            },
            "requested": {
                "command": task.command, "workdir": workdir, "image": task.image, "env_names": env_names,
                "files": files, "stdin": stdin, "egress": task.egress.requested, "secrets": task.secrets,
            },
            "observed": {
                "node": node, "versions": task.versions, "image_digest": isolation.image_digest,
                "tier": isolation.tier, "runtime": isolation.runtime, "start": isolation.start,
                "user": isolation.user, "allow_root": isolation.allow_root,
                "resources": task.resources, "timeout_seconds": task.timeout_seconds, "usage": task.usage,
                "created_at": task.created_at, "started_at": task.started_at, "ended_at": task.ended_at,
                "egress": ledger,
            },
            "reported": {
                "exit_code": task.exit_code, "signal": task.signal,
                "stdout": {"size_bytes": stdout.size_bytes, "truncated": task.stdout.truncated},
                "stderr": {"size_bytes": stderr.size_bytes, "truncated": task.stderr.truncated},
                "artifacts_omitted": task.artifacts_omitted,
            },
        });
        let subject = streams.into_iter().chain(artifacts).map(subject).collect();
        Self { kind: IN_TOTO.into(), subject, predicate_type: PREDICATE_TYPE.into(), predicate }
    }

    fn is_receipt(&self) -> bool {
        self.kind == IN_TOTO && self.predicate_type == PREDICATE_TYPE
    }
}
