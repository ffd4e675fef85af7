//! What a request says outside its body: the id in its path, its query, and its headers.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use axum::extract::{FromRequestParts, Path, RawPathParams};
use axum::http::HeaderMap;
use axum::http::request::Parts;
use embercell_store::Filter;
use embercell_types::moment;
use embercell_vmm_manager::error::Error;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use uuid::Uuid;

use crate::Problem;

pub const MAX_WAIT_SECONDS: f64 = 86_400.0;
pub const MAX_PAGE: u32 = 1000;
const MAX_PARAMETERS: usize = 100;

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The `{id}` of a route, and its `{*path}`, `{command}` or `{grant}` if it has one.
pub struct Target {
    pub id: Uuid,
    pub path: String,
}

impl<S: Send + Sync> FromRequestParts<S> for Target {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let params =
            RawPathParams::from_request_parts(parts, state).await.map_err(|_| Error::NotFound("path"))?;
        let get = |name| params.iter().find(|(key, _)| *key == name).map_or("", |(_, value)| value);
        Ok(Self {
            id: get("id").parse().map_err(|_| Error::NotFound("id"))?,
            path: ["path", "command", "grant"].map(get).concat(),
        })
    }
}

/// The `{name}` of a route.
pub struct Name(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        Ok(Self(
            Path::<String>::from_request_parts(parts, state).await.map_err(|_| Error::NotFound("name"))?.0,
        ))
    }
}

/// A handler takes what it knows, then calls [`Query::finish`], so that a misspelt name is an error.
pub struct Query(Vec<(String, String)>);

impl<S: Send + Sync> FromRequestParts<S> for Query {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let query = parts.uri.query().unwrap_or("");
        // The parser would put U+FFFD in place of such bytes, and so name another file.
        if let Some(pair) = query.split('&').find(|pair| percent_decode_str(pair).decode_utf8().is_err()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            return Err(Problem::invalid(
                name,
                format!("{value} is not UTF-8; a file of such a name can be copied in an archive"),
            ));
        }
        let pairs: Vec<_> = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        match pairs.get(MAX_PARAMETERS) {
            Some((name, _)) => {
                Err(Problem::invalid(name, format!("a query has at most {MAX_PARAMETERS} parameters")))
            }
            None => Ok(Self(pairs)),
        }
    }
}

impl Query {
    fn take_all(&mut self, name: &str) -> Vec<String> {
        self.0.extract_if(.., |(key, _)| key == name).map(|(_, value)| value).collect()
    }

    pub fn take<T: FromStr<Err: Display>>(&mut self, name: &str) -> Result<Option<T>, Problem> {
        match self.take_all(name).as_slice() {
            [] => Ok(None),
            [value] => value.parse().map(Some).map_err(|error| Problem::invalid(name, error)),
            _ => Err(Problem::invalid(name, "is given twice")),
        }
    }

    /// Python's HTTP clients send `True`.
    pub fn flag(&mut self, name: &str) -> Result<bool, Problem> {
        match self.take::<String>(name)?.map(|value| value.to_lowercase()).as_deref() {
            Some("true" | "1") => Ok(true),
            Some("false" | "0") | None => Ok(false),
            Some(_) => Err(Problem::invalid(name, "must be true or false")),
        }
    }

    pub fn time(&mut self, name: &str) -> Result<Option<Timestamp>, Problem> {
        let text = self.take::<String>(name)?;
        text.as_deref().map(moment::parse).transpose().map_err(|problem| Problem::invalid(name, problem))
    }

    pub fn needed(&mut self, name: &str) -> Result<String, Problem> {
        self.take(name)?.ok_or_else(|| Problem::invalid(name, "is required"))
    }

    pub fn wait(&mut self) -> Result<Duration, Problem> {
        self.wait_or(0.0)
    }

    pub fn wait_or(&mut self, usual_seconds: f64) -> Result<Duration, Problem> {
        match self.take::<String>("wait")?.map_or(Ok(usual_seconds), |seconds| seconds.parse::<f64>()) {
            Ok(seconds) if (0.0..=MAX_WAIT_SECONDS).contains(&seconds) => {
                Ok(Duration::from_secs_f64(seconds))
            }
            _ => Err(Problem::invalid(
                "wait",
                format!("must be a number of seconds from 0 to {MAX_WAIT_SECONDS}"),
            )),
        }
    }

    pub fn limit(&mut self) -> Result<u32, Problem> {
        let limit = Some(self.take("limit")?.unwrap_or(50)).filter(|limit| (1..=MAX_PAGE).contains(limit));
        limit.ok_or_else(|| Problem::invalid("limit", format!("must be from 1 to {MAX_PAGE}")))
    }

    pub fn filter(&mut self) -> Result<Filter, Problem> {
        let (tenant, owner) = (self.take("tenant")?, self.take("owner")?);
        Ok(Filter { tenant, owner, labels: self.labels()?, states: self.states()? })
    }

    pub fn labels(&mut self) -> Result<Vec<(String, String)>, Problem> {
        let split =
            |label: String| label.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
        let labels: Option<_> = self.take_all("label").into_iter().map(split).collect();
        labels.ok_or_else(|| Problem::invalid("label", "must be NAME=VALUE"))
    }

    pub fn states<State: FromStr<Err: Display> + PartialEq>(&mut self) -> Result<Vec<State>, Problem> {
        let mut states = Vec::new();
        for state in self.take_all("state").iter().flat_map(|states| states.split(',')) {
            let state = state.parse().map_err(|error| Problem::invalid("state", error))?;
            if !states.contains(&state) {
                states.push(state);
            }
        }
        Ok(states)
    }

    pub fn finish(self) -> Result<(), Problem> {
        self.0
            .first()
            .map_or(Ok(()), |(name, _)| Err(Problem::invalid(name, "is not a parameter of this route")))
    }
}

pub fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>, Problem> {
    let Some(value) = headers.get("idempotency-key") else { return Ok(None) };
    let key = value.to_str().ok().filter(|key| (1..=255).contains(&key.len()));
    Ok(Some(
        key.ok_or_else(|| Problem::invalid("Idempotency-Key", "must be 1 to 255 ASCII characters"))?
            .to_owned(),
    ))
}
