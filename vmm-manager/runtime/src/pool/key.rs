//! What tells the pools apart.

use embercell_policy::Shape;

use crate::machines::BootSource;

/// Any two sandboxes with the same key can stand in for each other.
#[derive(Clone, PartialEq)]
pub struct PoolKey {
    pub shape: Shape,
    /// Private, so that no pool can have a source with a caller's data.
    source: BootSource,
}

impl PoolKey {
    /// Returns `None` for a source whose guests must not be pooled.
    pub fn new(shape: &Shape, source: &BootSource) -> Option<Self> {
        (!source.has_caller_data()).then(|| Self { shape: shape.clone(), source: source.clone() })
    }

    pub fn of_image(shape: Shape) -> Self {
        Self { shape, source: BootSource::Image }
    }

    pub fn source(&self) -> BootSource {
        self.source.clone()
    }
}
