//! All that admission needs to know of an image.

use embercell_images::digest::Digest;
use embercell_images::{Accounts, Image, ImageConfig};

use crate::image::{NamedImage, Pull};
use crate::request::Tier;

pub struct ImageFacts {
    pub digest: Digest,
    /// The loosest tier that its provenance allows.
    pub tier_floor: Tier,
    pub allow_root: bool,
    pub config: ImageConfig,
    /// Absent until it has been imported.
    pub accounts: Option<Accounts>,
}

impl ImageFacts {
    pub fn of(NamedImage { digest, tier_floor, allow_root, .. }: &NamedImage, image: &Image) -> Self {
        let (config, accounts) = (image.config().clone(), Some(image.accounts().clone()));
        Self { digest: digest.clone(), tier_floor: *tier_floor, allow_root: *allow_root, config, accounts }
    }

    pub fn of_pulled(pull: &Pull, image: &Image) -> Self {
        Self { accounts: Some(image.accounts().clone()), ..Self::of_pull(pull) }
    }

    pub fn of_pull(Pull { image, .. }: &Pull) -> Self {
        let (digest, config) = (image.digest.clone(), image.config.clone());
        Self { digest, tier_floor: Tier::Untrusted, allow_root: false, config, accounts: None }
    }
}
