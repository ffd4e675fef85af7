//! The database: SQLite for one host, and PostgreSQL for a fleet. All SQL is in this module.

pub mod audit;
mod audit_log;
pub mod bucket;
mod conditions;
mod database;
mod fleet;
mod formats;
mod idempotency;
mod images;
mod keys;
mod names;
mod postgres;
mod postgres_session;
mod sandboxes;
mod secrets;
mod snapshots;
mod sql;
mod tasks;
mod tenants;
mod uploads;
mod usage;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use embercell_policy::config::Config;
use embercell_policy::sandbox::SandboxSpec;
use embercell_sys::error::{Doing, unless_missing};
use embercell_sys::files::{make_private_folder, sync};
use serde::de::DeserializeOwned;
use uuid::Uuid;

use crate::database::{Database, begin_on};
use crate::postgres::TransactionKind;
use crate::sql::{Row, sql};

pub use self::fleet::{Arrival, Lease, Notice, Notices, Placement, QuotaReservation};
pub use self::idempotency::Idempotency;
pub use self::sandboxes::{SandboxFilter, SandboxRow};
pub use self::secrets::StoredSecret;
pub use self::tasks::{Filter, Unfinished};
pub use self::tenants::Changed;

const FILE: &str = "embercell.db";
/// It holds the id of a fleet's node.
const NODE_FILE: &str = "node";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the database failed: {0}")]
    Database(#[from] sqlx::Error),
    #[error("the database does not answer")]
    Silent,
    #[error("it is not known whether a commit went through: {0}")]
    Uncertain(Box<StoreError>),
    #[error("database_url: cannot connect: {0}{advice}", advice = postgres_session::tls_advice(.0))]
    Unreachable(Box<StoreError>),
    #[error("this node no longer has its lease")]
    Fenced,
    #[error("the database holds a record that cannot be read: {0}")]
    Record(#[from] serde_json::Error),
    #[error("the database has format {format}, which a newer Embercell wrote; this one knows up to {known}")]
    Newer { format: u64, known: usize },
    #[error("{0}")]
    Misplaced(&'static str),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl StoreError {
    fn code(&self) -> Option<String> {
        match self {
            Self::Database(sqlx::Error::Database(error)) => error.code().map(String::from),
            _ => None,
        }
    }

    pub fn is_disk_full(&self) -> bool {
        match self {
            Self::Io(error) => error.kind() == io::ErrorKind::StorageFull,
            // SQLITE_FULL, and SQLITE_IOERR_SHMSIZE, for when the log's index cannot grow.
            _ => matches!(self.code().as_deref(), Some("13" | "4874")),
        }
    }

    /// Whether the same statement could succeed a moment later.
    fn may_pass(&self) -> bool {
        use sqlx::Error::{Io, PoolTimedOut, Protocol, Tls};
        // A lost connection, a deadlock, a lack of resources, a shutdown, a standby, and an idle transaction.
        const POSTGRESQL_CODES: [&str; 6] = ["08", "40", "53", "57", "25006", "25P03"];
        let is_listed =
            |code: String| code.len() == 5 && POSTGRESQL_CODES.iter().any(|start| code.starts_with(start));
        matches!(self, Self::Silent | Self::Database(Io(_) | PoolTimedOut | Protocol(_) | Tls(_)))
            || self.code().is_some_and(is_listed)
    }

    /// Whether a caller does well to try again, here or at another node.
    pub fn is_outage(&self) -> bool {
        self.may_pass() || matches!(self, Self::Uncertain(_) | Self::Fenced)
    }
}

type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Clone)]
pub struct Store {
    database: Database,
    node: String,
    /// Zero until this process has joined a fleet.
    term: Arc<AtomicU64>,
}

impl Store {
    pub fn exists(state_dir: &Path) -> bool {
        state_dir.join(FILE).exists()
    }

    /// The one that the config names. Neither kind ever stands in for the other.
    pub async fn named_by(config: &Config) -> Result<Self> {
        let state_dir = &config.state_dir;
        match &config.database_url {
            Some(_) if Self::exists(state_dir) => Err(StoreError::Misplaced(
                "database_url is set, and state_dir has records of its own; `embercell nodes move-in` carries them over",
            )),
            Some(_) => Self::in_fleet(config, &Uuid::now_v7().to_string()).await,
            None if state_dir.join(NODE_FILE).exists() && !Self::exists(state_dir) => {
                Err(StoreError::Misplaced("state_dir is that of a fleet's node, and database_url is not set"))
            }
            None => Self::open(state_dir).await,
        }
    }

    /// A host's own. Safe beside a running daemon.
    pub async fn open(state_dir: &Path) -> Result<Self> {
        make_private_folder(state_dir)?;
        let database = Database::in_file(&state_dir.join(FILE)).await?;
        let mut transaction = database.begin().await?;
        formats::COMMON.apply(&mut transaction).await?;
        let first =
            sql!("INSERT INTO nodes SELECT $1 WHERE NOT EXISTS (SELECT 1 FROM nodes)", Uuid::now_v7());
        transaction.run(&first).await?;
        let node = transaction.rows(&sql!("SELECT id FROM nodes")).await?;
        let node = node.first().ok_or(sqlx::Error::RowNotFound)?.get("id")?;
        transaction.commit().await?;
        Ok(Self { database, node, term: Arc::default() })
    }

    /// `new_id` is for a `state_dir` that has none yet.
    async fn in_fleet(config: &Config, new_id: &str) -> Result<Self> {
        let url = config.database_url.as_ref().ok_or(StoreError::Misplaced("database_url is not set"))?;
        // It outlasts every outage that the lease does.
        let patience = config.fleet.lease() + Duration::from_secs(5);
        let server = postgres::Server::open(url, config.fleet.database_connections, patience).await;
        let server = server.map_err(|error| StoreError::Unreachable(error.into()))?;
        let migrate = || async {
            let mut transaction = begin_on(&server, TransactionKind::Migration).await?;
            formats::COMMON.apply(&mut transaction).await?;
            formats::OF_FLEET.apply(&mut transaction).await?;
            transaction.commit().await
        };
        server.persist(migrate).await?;
        let database = Database::Postgres(server);
        Ok(Self { database, node: node_id(&config.state_dir, new_id)?, term: Arc::default() })
    }

    pub fn node(&self) -> &str {
        &self.node
    }

    /// Whether it is a fleet's.
    pub fn is_shared(&self) -> bool {
        matches!(self.database, Database::Postgres(_))
    }

    /// Opens a copy of a host's own database as it is at one moment. Writers go on meanwhile.
    pub async fn copy_to(&self, state_dir: &Path) -> Result<Self> {
        let path = state_dir.join(FILE);
        let path = path.to_str().ok_or_else(|| io::Error::other("the path is not UTF-8"))?;
        self.database.rows(&sql!("VACUUM INTO $1", path)).await?;
        Self::open(state_dir).await
    }

    /// It does not wait an outage out.
    pub async fn check(&self) -> Result<()> {
        let query = sql!("SELECT count FROM access_changes");
        let answer = tokio::time::timeout(Duration::from_secs(3), self.database.rows(&query)).await;
        answer.map_err(|_| StoreError::Silent)?.map(drop)
    }

    pub async fn close(&self) {
        self.database.close().await;
    }
}

fn node_id(state_dir: &Path, new_id: &str) -> io::Result<String> {
    let path = state_dir.join(NODE_FILE);
    if !path.exists() {
        make_private_folder(state_dir)?;
        let file = tempfile::NamedTempFile::new_in(state_dir).at("write in", state_dir)?;
        std::fs::write(&file, format!("{new_id}\n")).and_then(|()| sync(file.path())).at("write", &path)?;
        // If another process came first, its id stands.
        let _ = file.persist_noclobber(&path);
        sync(state_dir)?;
    }
    let id =
        unless_missing(std::fs::read_to_string(&path))?.and_then(|text| text.trim().parse::<Uuid>().ok());
    id.map(String::from).ok_or(io::Error::other("it must hold a UUID")).at("read", &path)
}

/// A row's `record` and `spec`.
fn with_spec<T: DeserializeOwned>(row: &Row) -> Result<(T, SandboxSpec)> {
    Ok((row.json("record")?, row.json("charter")?))
}

#[cfg(test)]
mod tests;

impl Store {
    pub fn tasks(&self) -> tasks::TaskRepository<'_> {
        tasks::TaskRepository(self)
    }

    pub fn sandboxes(&self) -> sandboxes::SandboxRepository<'_> {
        sandboxes::SandboxRepository(self)
    }

    pub fn snapshots(&self) -> snapshots::SnapshotRepository<'_> {
        snapshots::SnapshotRepository(self)
    }

    pub fn secrets(&self) -> secrets::SecretRepository<'_> {
        secrets::SecretRepository(self)
    }

    pub fn images(&self) -> images::ImageRepository<'_> {
        images::ImageRepository(self)
    }

    pub fn keys(&self) -> keys::KeyRepository<'_> {
        keys::KeyRepository(self)
    }

    pub fn tenants(&self) -> tenants::TenantRepository<'_> {
        tenants::TenantRepository(self)
    }

    pub fn usage(&self) -> usage::UsageRepository<'_> {
        usage::UsageRepository(self)
    }

    pub fn uploads(&self) -> uploads::UploadRepository<'_> {
        uploads::UploadRepository(self)
    }

    pub fn audit(&self) -> audit_log::AuditRepository<'_> {
        audit_log::AuditRepository(self)
    }

    pub fn catalog(&self) -> fleet::catalog::CatalogRepository<'_> {
        fleet::catalog::CatalogRepository(self)
    }

    pub fn imports(&self) -> fleet::imports::ImportRepository<'_> {
        fleet::imports::ImportRepository(self)
    }

    pub fn leases(&self) -> fleet::leases::LeaseRepository<'_> {
        fleet::leases::LeaseRepository(self)
    }

    pub fn losses(&self) -> fleet::losses::LossRepository<'_> {
        fleet::losses::LossRepository(self)
    }

    pub fn nodes(&self) -> fleet::nodes::NodeRepository<'_> {
        fleet::nodes::NodeRepository(self)
    }

    pub fn notices(&self) -> fleet::notices::NoticeRepository<'_> {
        fleet::notices::NoticeRepository(self)
    }

    pub fn placements(&self) -> fleet::places::PlacementRepository<'_> {
        fleet::places::PlacementRepository(self)
    }

    pub fn queue(&self) -> fleet::queue::QueueRepository<'_> {
        fleet::queue::QueueRepository(self)
    }

    pub fn settings(&self) -> fleet::settings::SettingRepository<'_> {
        fleet::settings::SettingRepository(self)
    }
}
