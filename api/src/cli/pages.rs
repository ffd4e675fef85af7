//! Reads a list to its end, page by page.

use anyhow::Result;
use embercell_client::Client;
use embercell_types::record::Page;
use reqwest::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_PAGE: usize = 200;

/// One page of a list route, of at most `limit` items.
pub async fn page<T: DeserializeOwned>(
    client: &Client,
    route: &str,
    query: &(impl Serialize + ?Sized),
    cursor: Option<String>,
    limit: usize,
) -> Result<Page<T>> {
    let request = client.request(Method::GET, &[route]).query(query);
    client.fetch(request.query(&(("limit", limit.min(MAX_PAGE)), ("cursor", cursor)))).await
}

/// Every item of a list route.
pub async fn all<T: DeserializeOwned>(client: &Client, route: &str) -> Result<Vec<T>> {
    list(client, route, &(), usize::MAX).await
}

/// The first `limit` items of a list route.
pub async fn list<T: DeserializeOwned>(
    client: &Client,
    route: &str,
    query: &(impl Serialize + ?Sized),
    limit: usize,
) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let mut cursor = None;
    while items.len() < limit {
        let page = page(client, route, query, cursor, limit).await?;
        items.extend(page.items);
        cursor = page.next_cursor;
        if cursor.is_none() {
            break;
        }
    }
    items.truncate(limit);
    Ok(items)
}
