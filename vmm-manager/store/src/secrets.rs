//! Secret rows. A value arrives here sealed.

use embercell_policy::Scope;
use embercell_types::tenancy::Secret;
use embercell_types::visibility::{Owned, Visibility};

use crate::audit::Event;
use crate::names::{NamedRow, Namesakes, name_in};
use crate::sql::{Row, sql};
use crate::{Result, Store};

#[derive(Clone)]
pub struct StoredSecret {
    pub secret: Secret,
    pub sealed: String,
    /// An admin wrote its value. Then only an admin can change it, though a user's key may have the same owner.
    pub is_made_by_admin: bool,
}

impl Owned for StoredSecret {
    fn tenant(&self) -> &str {
        &self.secret.tenant
    }

    fn owner(&self) -> &str {
        &self.secret.owner
    }

    fn visibility(&self) -> Visibility {
        self.secret.visibility
    }
}

impl NamedRow for StoredSecret {
    const TABLE: &'static str = "secrets";
    const COLUMNS: &'static str =
        "tenant, owner, visibility, is_made_by_admin, hosts, header, sealed, created_at, updated_at";

    fn read(row: &Row) -> Result<Self> {
        let secret = Secret {
            name: name_in(row.get("name")?).to_owned(),
            tenant: row.get("tenant")?,
            owner: row.get("owner")?,
            visibility: row.parsed("visibility")?,
            hosts: row.json("hosts")?,
            header: row.get("header")?,
            created_at: row.time("created_at")?.unwrap_or_default(),
            updated_at: row.time("updated_at")?.unwrap_or_default(),
        };
        Ok(Self { secret, sealed: row.get("sealed")?, is_made_by_admin: row.flag("is_made_by_admin")? })
    }

    /// Each sealing has a nonce of its own.
    fn is_unchanged_from(&self, earlier: &Self) -> bool {
        self.sealed == earlier.sealed && self.visibility() == earlier.visibility()
    }
}

#[derive(Clone, Copy)]
pub struct SecretRepository<'a>(pub(crate) &'a Store);

impl SecretRepository<'_> {
    /// Returns false, and changes nothing, if the name is taken or `old` has changed.
    pub async fn put(self, new: &StoredSecret, old: Option<&StoredSecret>, event: Event) -> Result<bool> {
        let Secret { name, tenant, owner, visibility, hosts, header, created_at, updated_at } = &new.secret;
        let mut transaction = self.0.begin_access_change().await?;
        let namesakes = Namesakes::lock(&mut transaction, tenant, name).await?;
        let Some(key) =
            namesakes.replace(&mut transaction, old.map_or(&[], std::slice::from_ref), new).await?
        else {
            return Ok(false);
        };
        let insert = sql!(
            "INSERT INTO secrets (tenant, name, owner, visibility, is_made_by_admin, hosts, header, sealed, \
             created_at, updated_at) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
            tenant,
            key,
            owner,
            visibility.to_string(),
            new.is_made_by_admin,
            serde_json::to_string(hosts)?,
            header,
            &new.sealed,
            *created_at,
            *updated_at,
        );
        self.0.commit_if_changed(transaction, &insert, event).await
    }

    /// Of all owners.
    pub async fn named(self, tenant: &str, name: &str) -> Result<Vec<StoredSecret>> {
        self.0.all_named(tenant, name).await
    }

    /// Those that `scope` shows, each with its cursor.
    pub async fn list(
        self,
        scope: Scope<'_>,
        cursor: &str,
        limit: u32,
    ) -> Result<Vec<(String, StoredSecret)>> {
        self.0.shown_in(scope, cursor, limit).await
    }

    pub async fn count_made_by_users(self, tenant: &str) -> Result<u64> {
        let count =
            sql!("SELECT COUNT(*) AS amount FROM secrets WHERE tenant = $1 AND is_made_by_admin = 0", tenant);
        self.0.database.amount(&count).await
    }

    /// Returns false, and changes nothing, if it has changed.
    pub async fn delete(self, old: &StoredSecret, event: Event) -> Result<bool> {
        let mut transaction = self.0.begin_access_change().await?;
        let mut namesakes = Namesakes::lock(&mut transaction, old.tenant(), &old.secret.name).await?;
        if !namesakes.delete(&mut transaction, old).await? {
            return Ok(false);
        }
        self.0.commit_with(transaction, event).await.map(|()| true)
    }
}
