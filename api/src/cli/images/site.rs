//! Lists, shares and removes images, on a server or straight on this host.

use anyhow::Result;
use embercell_client::Client;
use embercell_policy::Caller;
use embercell_types::image::{NamedImage, Pruned};
use embercell_types::visibility::{Visibility, VisibilityRequest};
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::library::{ImageScope, ImageService};
use reqwest::{Method, RequestBuilder};

use crate::cli::admin::Admin;
use crate::cli::pages::{PAGE, all_pages, list};

pub enum Site<'a> {
    Host(Box<ImageService>),
    Server(&'a Client),
}

fn query(image_scope: &ImageScope) -> Vec<(&'static str, String)> {
    let catalog = image_scope.catalog.then(|| ("catalog", "true".into()));
    catalog.into_iter().chain(image_scope.tenant.clone().map(|name| ("tenant", name))).collect()
}

fn request(client: &Client, method: Method, image_scope: &ImageScope, name: &str) -> RequestBuilder {
    client
        .request(method, &["images", name])
        .query(&query(image_scope))
        .query(&[("owner", &image_scope.owner)])
}

/// Root on the host has no tenant of its own.
fn on_the_host(image_scope: &ImageScope) -> ImageScope {
    ImageScope { catalog: image_scope.catalog || image_scope.tenant.is_none(), ..image_scope.clone() }
}

fn advise(error: Error, image_scope: &ImageScope) -> anyhow::Error {
    match error {
        Error::NotFound(_) if image_scope.tenant.is_none() => {
            anyhow::anyhow!("{error} in the catalog; --tenant looks among a tenant's")
        }
        error => error.into(),
    }
}

impl<'a> Site<'a> {
    pub fn of(admin: &'a Admin) -> Result<Self> {
        Ok(match admin {
            Admin::Host(store, config) => {
                Self::Host(ImageService::open(config, store.clone(), &config.state_dir)?.into())
            }
            Admin::Server(client) => Self::Server(client),
        })
    }

    pub async fn list(&self, image_scope: &ImageScope) -> Result<Vec<NamedImage>> {
        match self {
            Self::Host(library) => {
                let page = async |cursor: Option<String>| {
                    Ok(library.list(&Caller::host(), image_scope, cursor.as_deref(), PAGE).await?)
                };
                all_pages(usize::MAX, page).await
            }
            Self::Server(client) => list(client, "images", &query(image_scope), usize::MAX).await,
        }
    }

    pub async fn show(&self, image_scope: &ImageScope, name: &str) -> Result<NamedImage> {
        match self {
            Self::Host(library) => library
                .show(&Caller::host(), &on_the_host(image_scope), name)
                .await
                .map_err(|error| advise(error, image_scope)),
            Self::Server(client) => {
                Ok(client.send(request(client, Method::GET, image_scope, name)).await?.json().await?)
            }
        }
    }

    pub async fn remove(&self, image_scope: &ImageScope, name: &str) -> Result<()> {
        match self {
            Self::Host(library) => {
                let removed = library.remove(&Caller::host(), &on_the_host(image_scope), name).await;
                let removed = removed.map_err(|error| advise(error, image_scope))?;
                Ok(library.finish_pruning(&Caller::host(), vec![removed]).await.map(drop)?)
            }
            Self::Server(client) => {
                client.send(request(client, Method::DELETE, image_scope, name)).await.map(drop)
            }
        }
    }

    pub async fn set_visibility(
        &self,
        image_scope: &ImageScope,
        names: &[String],
        visibility: Visibility,
    ) -> Result<()> {
        for name in names {
            match self {
                Self::Host(library) => {
                    let changed = library
                        .set_visibility(&Caller::host(), &on_the_host(image_scope), name, visibility)
                        .await;
                    changed.map_err(|error| advise(error, image_scope))?;
                }
                Self::Server(client) => {
                    client
                        .send(
                            request(client, Method::PATCH, image_scope, name)
                                .json(&VisibilityRequest { visibility }),
                        )
                        .await?;
                }
            }
        }
        Ok(())
    }

    pub async fn prune(&self, image_scope: &ImageScope) -> Result<Pruned> {
        match self {
            Self::Host(library) => {
                let removed = library.forget_pulled(&Caller::host(), image_scope).await?;
                Ok(library.finish_pruning(&Caller::host(), removed).await?)
            }
            Self::Server(client) => Ok(client
                .send_unhurried(request(client, Method::POST, image_scope, "prune"))
                .await?
                .json()
                .await?),
        }
    }
}
