//! Secret rows. A value arrives here sealed.

use embercell_policy::Scope;
use embercell_types::tenancy::Secret;
use embercell_types::visibility::{Owned, Visibility};

use crate::access_changes;
use crate::audit::Event;
use crate::context::Context;
use crate::error::Result;
use crate::names::{self, LockedName, NamedRow, name_in};
use crate::sql::{Row, sql};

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
pub struct SecretRepository<'a> {
    pub(crate) context: &'a Context,
}

impl SecretRepository<'_> {
    /// Returns false, and changes nothing, if the name is taken or `old` has changed.
    pub async fn put(self, new: &StoredSecret, old: Option<&StoredSecret>, event: Event) -> Result<bool> {
        let Secret { name, tenant, owner, visibility, hosts, header, created_at, updated_at } = &new.secret;
        let mut transaction = access_changes::begin(&self.context.database, tenant).await?;
        let locked = LockedName::lock(&mut transaction, tenant, name).await?;
        let Some(key) = locked.replace(&mut transaction, old.map_or(&[], std::slice::from_ref), new).await?
        else {
            return transaction.roll_back(false).await;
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
        transaction.commit_if_changed(insert, vec![self.context.audit(event)]).await
    }

    /// The secrets with this name, of all owners.
    pub async fn named(self, tenant: &str, name: &str) -> Result<Vec<StoredSecret>> {
        names::all_named(&self.context.database, tenant, name).await
    }

    /// The secrets that are visible in `scope`, each with its cursor.
    pub async fn list(
        self,
        scope: Scope<'_>,
        cursor: &str,
        limit: u32,
    ) -> Result<Vec<(String, StoredSecret)>> {
        names::shown_in(&self.context.database, scope, cursor, limit).await
    }

    pub async fn count_made_by_users(self, tenant: &str) -> Result<u64> {
        let count =
            sql!("SELECT COUNT(*) AS amount FROM secrets WHERE tenant = $1 AND is_made_by_admin = 0", tenant);
        self.context.database.amount(&count).await
    }

    /// Returns false, and changes nothing, if the secret has changed since `old` was read.
    pub async fn delete(self, old: &StoredSecret, event: Event) -> Result<bool> {
        let mut transaction = access_changes::begin(&self.context.database, old.tenant()).await?;
        let mut locked = LockedName::lock(&mut transaction, old.tenant(), &old.secret.name).await?;
        if !locked.delete(&mut transaction, old).await? {
            return transaction.roll_back(false).await;
        }
        transaction.commit_with(vec![self.context.audit(event)]).await.map(|()| true)
    }
}
