//! What the `share` and `unshare` commands have in common.

use anyhow::Result;
use embercell_client::Client;
use embercell_types::visibility::{Visibility, VisibilityRequest};
use reqwest::Method;

/// `collection` is the route that has `names`.
pub async fn set_visibility(
    client: &Client,
    collection: &str,
    names: &[impl ToString],
    visibility: Visibility,
) -> Result<()> {
    for name in names {
        let request = client.request(Method::PATCH, &[collection, &name.to_string()]);
        client.send(request.json(&VisibilityRequest { visibility })).await?;
    }
    Ok(())
}
