//! Makes sandboxes, in the steps at which they can wait for a task.
//!
//! ```text
//! prepare ─▶ Shell ── start, check, personalize ─▶ Blank ── bind ─▶ Sandbox
//! ```

use embercell_images::{Depot, Image};

use super::fault::{Fault, not_started};
use super::{Blank, Sandbox};
use crate::catalog::{Catalog, image_in};
use crate::policy::{Profile, Shape};
use crate::runtime::{Outlook, Priority, Runtimes, Shell};

pub struct Provider {
    pub catalog: Catalog,
    /// It has what tenants brought.
    pub depot: Depot,
    pub runtimes: Runtimes,
}

impl Provider {
    pub fn image_of(&self, shape: &Shape) -> Result<Image, Fault> {
        let image = match image_in(&self.catalog.depot, shape.image_digest())? {
            None => image_in(&self.depot, shape.image_digest())?,
            image => image,
        };
        image.ok_or_else(|| Fault::Start(format!("image {} is gone", shape.image_digest())))
    }

    pub async fn prepare(&self, shape: &Shape, priority: Priority, outlook: Outlook) -> Result<Shell, Fault> {
        self.runtimes.prepare(shape, self.image_of(shape)?, priority, outlook).await.map_err(not_started)
    }

    /// Every step at once.
    pub async fn start(&self, profile: &Profile, outlook: Outlook) -> Result<Sandbox, Fault> {
        let shell = self.prepare(profile.shape(), Priority::high(), outlook).await?;
        Ok(Blank::start(shell).await?.bind(profile))
    }
}
