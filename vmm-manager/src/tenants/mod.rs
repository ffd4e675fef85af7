//! Tenants, their keys and their secrets, and word of each change to them.

mod accounts;
mod changes;
pub mod egress_check;
mod refusals;
mod secrets;

pub use self::accounts::{Accounts, secret_of};
pub(crate) use self::changes::TenantWatch;
pub use self::changes::{KeyWatch, Tenants};
pub use self::refusals::Refusals;
pub use self::secrets::{Secrets, Whose};
