//! The operator's settings. `docs/configuration.md` explains each key.

mod current;
mod database_url;
mod egress;
mod fleet;
mod load;
mod pools;
mod registries;
mod sandboxes;
mod settings;
mod tiers;

pub use self::current::Current;
pub use self::database_url::{DatabaseTls, DatabaseUrl};
pub use self::egress::Egress;
pub use self::fleet::{Fleet, ObjectStoreUrl};
pub use self::load::{ConfigError, DEFAULT_PATH};
pub use self::registries::{Mirror, Registries, RegistryHost};
pub use self::sandboxes::{E2b, Ports};
pub use self::settings::{
    Capacity, Config, Defaults, Http, Limits, LogFormat, Pool, Retention, Tls, mib_to_bytes,
};
pub use self::tiers::Tiers;
