//! Waits for a time of day.

use embercell_types::time::now;
use jiff::Timestamp;

/// With no time, it never returns.
pub(crate) async fn until(time: Option<Timestamp>) {
    let Some(time) = time else { return std::future::pending().await };
    tokio::time::sleep(time.duration_since(now()).try_into().unwrap_or_default()).await;
}
