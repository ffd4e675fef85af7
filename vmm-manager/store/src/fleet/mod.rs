//! The tables that only a fleet has. Their SQL is PostgreSQL's own.

mod catalog;
mod imports;
mod leases;
mod losses;
mod moving;
mod nodes;
mod notices;
mod places;
mod queue;
mod settings;

pub use self::leases::Lease;
pub use self::notices::{Notice, Notices};
pub use self::places::{Arrival, Placement, QuotaReservation};
pub use self::queue::{Claim, Head};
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
