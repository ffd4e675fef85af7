//! The tables that only a fleet has. Their SQL is PostgreSQL's own.

pub(crate) mod catalog;
pub(crate) mod imports;
pub(crate) mod leases;
pub(crate) mod losses;
mod moving;
pub(crate) mod nodes;
pub(crate) mod notices;
pub(crate) mod places;
pub(crate) mod queue;
pub(crate) mod settings;

pub use self::leases::Lease;
pub use self::notices::{Notice, Notices};
pub use self::places::{Arrival, Placement, QuotaReservation};
use crate::database::Database;
use crate::postgres::Server;
use crate::{Result, Store, StoreError};

impl Store {
    fn server(&self) -> Result<&Server> {
        match &self.database {
            Database::Postgres(server) => Ok(server),
            Database::Sqlite { .. } => Err(StoreError::Misplaced("this host is in no fleet")),
        }
    }
}
