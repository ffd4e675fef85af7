//! Makes sandboxes, in the steps at which they can wait for a task.
//!
//! ```text
//! prepare ─▶ Shell ── start, check, personalize ─▶ Blank ── bind ─▶ Guest
//! ```

use embercell_images::catalog::{Catalog, image_in};
use embercell_images::{Image, ImageStore};
use embercell_policy::{Profile, Shape};

use super::fault::{Fault, not_started};
use super::{Guest, WarmInstance};
use crate::machines::{ExpectedUse, PreparedInstance, Priority, Runtimes};

pub struct Provider {
    pub catalog: Catalog,
    /// It has what tenants brought.
    pub image_store: ImageStore,
    pub runtimes: Runtimes,
}

impl Provider {
    pub fn image_of(&self, shape: &Shape) -> Result<Image, Fault> {
        let image = match image_in(&self.catalog.image_store, shape.image_digest())? {
            None => image_in(&self.image_store, shape.image_digest())?,
            image => image,
        };
        image.ok_or_else(|| Fault::Start(format!("image {} is gone", shape.image_digest())))
    }

    pub async fn prepare(
        &self,
        shape: &Shape,
        priority: Priority,
        expected_use: ExpectedUse,
    ) -> Result<PreparedInstance, Fault> {
        self.runtimes.prepare(shape, self.image_of(shape)?, priority, expected_use).await.map_err(not_started)
    }

    /// Every step at once.
    pub async fn start(&self, profile: &Profile, expected_use: ExpectedUse) -> Result<Guest, Fault> {
        let prepared = self.prepare(profile.shape(), Priority::high(), expected_use).await?;
        Ok(WarmInstance::start(prepared).await?.bind(profile))
    }
}
