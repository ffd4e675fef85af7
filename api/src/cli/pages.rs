//! Reads a list to its end, page by page.

use anyhow::Result;
use embercell_client::Client;
use embercell_types::record::Page;
use reqwest::Method;
use serde::de::DeserializeOwned;

pub const PAGE: u32 = 200;

/// The first `limit` items of a list route.
pub async fn list<T: DeserializeOwned>(
    client: &Client,
    route: &str,
    query: &[(&str, String)],
    limit: usize,
) -> Result<Vec<T>> {
    let page = async |cursor: Option<String>| {
        let request =
            client.request(Method::GET, &[route]).query(query).query(&[("limit", limit.min(PAGE as usize))]);
        Ok(client.send(request.query(&[("cursor", cursor)])).await?.json().await?)
    };
    all_pages(limit, page).await
}

pub async fn all_pages<T>(
    limit: usize,
    fetch: impl AsyncFn(Option<String>) -> Result<Page<T>>,
) -> Result<Vec<T>> {
    let (mut items, mut cursor) = (Vec::new(), None);
    while items.len() < limit {
        let page = fetch(cursor).await?;
        items.extend(page.items);
        cursor = page.next_cursor;
        if cursor.is_none() {
            break;
        }
    }
    items.truncate(limit);
    Ok(items)
}
