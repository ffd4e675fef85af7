//! The calls that list, show, share and remove images.

use anyhow::{Result, anyhow};
use embercell_client::{Client, Problem};
use embercell_types::image::{NamedImage, Pruned};
use embercell_types::visibility::{Visibility, VisibilityRequest};
use reqwest::{Method, RequestBuilder, Response};
use serde::Serialize;

use super::args::Args;
use crate::cli::pages::list;

pub struct Calls<'a> {
    pub client: &'a Client,
    pub args: &'a Args,
    pub is_on_host: bool,
}

impl Calls<'_> {
    fn scope(&self, catalog: bool) -> impl Serialize {
        (("catalog", catalog || self.args.catalog), ("tenant", &self.args.tenant))
    }

    /// The host has no tenant of its own, so there a name is looked up in the catalog unless a tenant is given.
    fn defaults_to_catalog(&self) -> bool {
        self.is_on_host && self.args.tenant.is_none()
    }

    fn request(&self, method: Method, name: &str) -> RequestBuilder {
        let request = self.client.request(method, &["images", name]);
        request.query(&self.scope(self.defaults_to_catalog())).query(&[("owner", &self.args.owner)])
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        match self.client.send(request).await {
            Err(error) if self.defaults_to_catalog() && Problem::is(&error, "not_found") => {
                Err(anyhow!("{error} in the catalog; --tenant looks among a tenant's"))
            }
            outcome => outcome,
        }
    }

    pub async fn list(&self) -> Result<Vec<NamedImage>> {
        list(self.client, "images", &self.scope(false), usize::MAX).await
    }

    pub async fn show(&self, name: &str) -> Result<NamedImage> {
        Ok(self.send(self.request(Method::GET, name)).await?.json().await?)
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        self.send(self.request(Method::DELETE, name)).await.map(drop)
    }

    pub async fn set_visibility(&self, names: &[String], visibility: Visibility) -> Result<()> {
        for name in names {
            self.send(self.request(Method::PATCH, name).json(&VisibilityRequest { visibility })).await?;
        }
        Ok(())
    }

    /// With `catalog`, prunes the catalog whatever the flags say.
    pub async fn prune(&self, catalog: bool) -> Result<Pruned> {
        let request = self.client.request(Method::POST, &["images", "prune"]).query(&self.scope(catalog));
        Ok(self.client.send_without_deadline(request).await?.json().await?)
    }
}
