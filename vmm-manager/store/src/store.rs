//! Opens the database, and hands out its repositories.

use std::io;
use std::path::Path;
use std::time::Duration;

use embercell_policy::config::Config;
use embercell_sys::error::{IoContext, unless_missing};
use embercell_sys::files::{make_private_folder, sync};
use uuid::Uuid;

use crate::audit_log::AuditRepository;
use crate::context::Context;
use crate::database::{Database, begin_on};
use crate::error::{Result, StoreError};
use crate::fleet::catalog::CatalogRepository;
use crate::fleet::imports::ImportRepository;
use crate::fleet::leases::LeaseRepository;
use crate::fleet::nodes::NodeRepository;
use crate::fleet::notices::NoticeRepository;
use crate::fleet::placements::PlacementRepository;
use crate::fleet::queue::QueueRepository;
use crate::fleet::settings::SettingRepository;
use crate::formats;
use crate::images::ImageRepository;
use crate::keys::KeyRepository;
use crate::losses::LossRepository;
use crate::postgres::{Server, TransactionKind};
use crate::sandboxes::SandboxRepository;
use crate::secrets::SecretRepository;
use crate::snapshots::SnapshotRepository;
use crate::sql::sql;
use crate::tasks::TaskRepository;
use crate::tenants::TenantRepository;
use crate::uploads::UploadRepository;
use crate::usage::UsageRepository;

pub const FILE: &str = "embercell.db";
/// The file that holds the id of a fleet's node.
const NODE_FILE: &str = "node";

#[derive(Clone)]
pub struct Store {
    pub(crate) context: Context,
}

impl Store {
    pub fn exists(state_dir: &Path) -> bool {
        state_dir.join(FILE).exists()
    }

    /// Opens the database that the config names. It fails if `state_dir` belongs to the other kind of database.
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

    /// Opens a single host's SQLite database. This is safe beside a running daemon.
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
        Ok(Self { context: Context::new(database, node) })
    }

    /// Opens a fleet's database. `new_id` becomes the node's id if `state_dir` has none yet.
    pub(crate) async fn in_fleet(config: &Config, new_id: &str) -> Result<Self> {
        let url = config.database_url.as_ref().ok_or(StoreError::Misplaced("database_url is not set"))?;
        // Statements are retried through any outage that the lease survives.
        let patience = config.fleet.lease() + Duration::from_secs(5);
        let server = Server::open(url, config.fleet.database_connections, patience).await;
        let server = server.map_err(|error| StoreError::Unreachable(error.into()))?;
        let migrate = || async {
            let mut transaction = begin_on(&server, TransactionKind::Migration).await?;
            formats::COMMON.apply(&mut transaction).await?;
            formats::OF_FLEET.apply(&mut transaction).await?;
            transaction.commit().await
        };
        server.persist(migrate).await?;
        let database = Database::Postgres(server);
        Ok(Self { context: Context::new(database, node_id(&config.state_dir, new_id)?) })
    }

    pub fn node(&self) -> &str {
        &self.context.node
    }

    /// Whether the database is a fleet's.
    pub fn is_shared(&self) -> bool {
        self.context.is_shared()
    }

    /// Whether this host may make its own key for secrets. In a fleet, the other nodes could not use that key.
    pub fn may_make_secrets_key(&self) -> bool {
        !self.is_shared()
    }

    /// Whether `config` names a database that exists, or may exist. Opening any other would create it.
    pub fn is_set_up(config: &Config) -> bool {
        config.database_url.is_some() || Self::exists(&config.state_dir)
    }

    /// Checks that the config names a database which exists, and is this host's alone.
    pub fn check_is_own(Config { state_dir, database_url, .. }: &Config) -> io::Result<()> {
        let why = match database_url {
            _ if Self::exists(state_dir) => return Ok(()),
            Some(_) => {
                "this host is a node of a fleet; back up its database and its bucket with their own tools"
                    .into()
            }
            None => format!("{} has no database", state_dir.display()),
        };
        Err(io::Error::other(why))
    }

    /// Opens a copy of a host's own database as it is at one moment. Writers go on meanwhile.
    pub async fn copy_to(&self, state_dir: &Path) -> Result<Self> {
        let path = state_dir.join(FILE);
        let path = path.to_str().ok_or_else(|| io::Error::other("the path is not UTF-8"))?;
        self.context.database.rows(&sql!("VACUUM INTO $1", path)).await?;
        Self::open(state_dir).await
    }

    /// Checks that the database answers, without waiting for an outage to end.
    pub async fn check(&self) -> Result<()> {
        let query = sql!("SELECT count FROM access_changes");
        let answer = tokio::time::timeout(Duration::from_secs(3), self.context.database.rows(&query)).await;
        answer.map_err(|_| StoreError::Silent)?.map(drop)
    }

    pub async fn close(&self) {
        self.context.database.close().await;
    }

    pub fn tasks(&self) -> TaskRepository<'_> {
        TaskRepository { context: &self.context }
    }

    pub fn sandboxes(&self) -> SandboxRepository<'_> {
        SandboxRepository { context: &self.context }
    }

    pub fn snapshots(&self) -> SnapshotRepository<'_> {
        SnapshotRepository { context: &self.context }
    }

    pub fn secrets(&self) -> SecretRepository<'_> {
        SecretRepository { context: &self.context }
    }

    pub fn images(&self) -> ImageRepository<'_> {
        ImageRepository { context: &self.context }
    }

    pub fn keys(&self) -> KeyRepository<'_> {
        KeyRepository { context: &self.context }
    }

    pub fn tenants(&self) -> TenantRepository<'_> {
        TenantRepository { context: &self.context }
    }

    pub fn usage(&self) -> UsageRepository<'_> {
        UsageRepository { context: &self.context }
    }

    pub fn uploads(&self) -> UploadRepository<'_> {
        UploadRepository { context: &self.context }
    }

    pub fn audit(&self) -> AuditRepository<'_> {
        AuditRepository { context: &self.context }
    }

    pub fn catalog(&self) -> CatalogRepository<'_> {
        CatalogRepository { context: &self.context }
    }

    pub fn imports(&self) -> ImportRepository<'_> {
        ImportRepository { context: &self.context }
    }

    pub fn leases(&self) -> LeaseRepository<'_> {
        LeaseRepository { context: &self.context }
    }

    pub fn losses(&self) -> LossRepository<'_> {
        LossRepository { context: &self.context }
    }

    pub fn nodes(&self) -> NodeRepository<'_> {
        NodeRepository { context: &self.context }
    }

    pub fn notices(&self) -> NoticeRepository<'_> {
        NoticeRepository { context: &self.context }
    }

    pub fn placements(&self) -> PlacementRepository<'_> {
        PlacementRepository { context: &self.context }
    }

    pub fn queue(&self) -> QueueRepository<'_> {
        QueueRepository { context: &self.context }
    }

    pub fn settings(&self) -> SettingRepository<'_> {
        SettingRepository { context: &self.context }
    }
}

fn node_id(state_dir: &Path, new_id: &str) -> io::Result<String> {
    let path = state_dir.join(NODE_FILE);
    if !path.exists() {
        make_private_folder(state_dir)?;
        let file = tempfile::NamedTempFile::new_in(state_dir).at("write in", state_dir)?;
        std::fs::write(&file, format!("{new_id}\n")).and_then(|()| sync(file.path())).at("write", &path)?;
        // If another process came first, its id is kept.
        let _ = file.persist_noclobber(&path);
        sync(state_dir)?;
    }
    let id =
        unless_missing(std::fs::read_to_string(&path))?.and_then(|text| text.trim().parse::<Uuid>().ok());
    id.map(String::from).ok_or(io::Error::other("it must hold a UUID")).at("read", &path)
}
