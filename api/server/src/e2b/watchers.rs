//! Watches on folders: as a stream, or kept here for an SDK that polls.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use axum::{Extension, Json};
use embercell_types::sandbox::FileChangeKind;
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::sandboxes::Watch;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::access::Guest;
use super::filesystem::{described, require_text};
use super::rpc;
use crate::{Payload, Problem};

const MAX_UNFETCHED_BYTES: usize = 1 << 20;

type Answer = Result<Json<Value>, Problem>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Request {
    path: String,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

struct Changes {
    watch: Watch,
    include_entry: bool,
}

/// By sandbox and id.
#[derive(Clone, Default)]
pub struct Watchers(Arc<Mutex<BTreeMap<(Uuid, String), Watcher>>>);

#[derive(Default)]
struct Watcher {
    events: Vec<Value>,
    bytes: usize,
    /// The failure is reported after the earlier events have been fetched.
    failure: Option<Problem>,
    removed: CancellationToken,
}

impl Changes {
    async fn open(guest: &Guest, request: Request) -> Result<Self, Problem> {
        let watch = guest.files()?.watch(&guest.resolve(&request.path)?, request.recursive).await?;
        Ok(Self { watch, include_entry: request.include_entry })
    }

    async fn next(&mut self) -> Result<Option<Value>, Problem> {
        let Some(change) = self.watch.next().await? else { return Ok(None) };
        require_text(&change.name, change.name_base64.as_ref())?;
        let kind = match change.kind {
            FileChangeKind::Created => "EVENT_TYPE_CREATE",
            FileChangeKind::Written => "EVENT_TYPE_WRITE",
            FileChangeKind::Removed => "EVENT_TYPE_REMOVE",
            FileChangeKind::Renamed => "EVENT_TYPE_RENAME",
            FileChangeKind::AttributesChanged => "EVENT_TYPE_CHMOD",
        };
        let entry = change.entry.as_ref().filter(|_| self.include_entry).map(described).transpose()?;
        Ok(Some(json!({"name": change.name, "type": kind, "entry": entry})))
    }
}

pub async fn stream(guest: Guest, headers: HeaderMap, body: Payload) -> Result<Response, Problem> {
    let changes = Changes::open(&guest, rpc::only_message(body).await?).await?;
    let events = stream::try_unfold(changes, async |mut changes| {
        Ok(changes.next().await?.map(|event| (json!({"filesystem": event}), changes)))
    });
    Ok(rpc::respond(
        &headers,
        json!({"keepalive": {}}),
        stream::iter([Ok(json!({"start": {}}))]).chain(events),
    ))
}

impl Watchers {
    fn all(&self) -> MutexGuard<'_, BTreeMap<(Uuid, String), Watcher>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn collect(&self, key: &(Uuid, String), changes: &mut Changes) -> Result<(), Problem> {
        while let Some(event) = changes.next().await? {
            let mut all = self.all();
            let Some(watcher) = all.get_mut(key) else { break };
            watcher.bytes += event.to_string().len();
            if watcher.bytes > MAX_UNFETCHED_BYTES {
                return Err(Problem::new(
                    StatusCode::GONE,
                    "output_dropped",
                    "the watch has ended: 1 MiB of events were not fetched",
                ));
            }
            watcher.events.push(event);
        }
        Ok(())
    }
}

pub async fn create(guest: Guest, Extension(watchers): Extension<Watchers>, body: Payload) -> Answer {
    let mut changes = Changes::open(&guest, body.json().await?).await?;
    let watcher = Watcher::default();
    let key = (guest.sandbox, Uuid::now_v7().to_string());
    let removed = watcher.removed.clone();
    let answer = json!({"watcherId": key.1});
    watchers.all().insert(key.clone(), watcher);
    // The task keeps its watch until it ends, so a sandbox has no more watchers than it may have watches.
    tokio::spawn(async move {
        let keep = async {
            let failure = watchers.collect(&key, &mut changes).await.err();
            watchers.all().entry(key.clone()).and_modify(|watcher| watcher.failure = failure);
            guest.session.until_over().await
        };
        removed.run_until_cancelled(keep).await;
        watchers.all().remove(&key);
    });
    Ok(Json(answer))
}

pub async fn events(guest: Guest, Extension(watchers): Extension<Watchers>, body: Payload) -> Answer {
    let key = (guest.sandbox, body.json::<Request>().await?.watcher_id);
    let mut all = watchers.all();
    let watcher = all.get_mut(&key).ok_or(Error::NotFound("watcher"))?;
    watcher.bytes = 0;
    match (std::mem::take(&mut watcher.events), &watcher.failure) {
        (events, Some(failure)) if events.is_empty() => Err(failure.clone()),
        (events, _) => Ok(Json(json!({"events": events}))),
    }
}

pub async fn remove(guest: Guest, Extension(watchers): Extension<Watchers>, body: Payload) -> Answer {
    let key = (guest.sandbox, body.json::<Request>().await?.watcher_id);
    watchers.all().remove(&key).ok_or(Error::NotFound("watcher"))?.removed.cancel();
    Ok(Json(json!({})))
}
