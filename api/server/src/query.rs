//! Extractors for what a request says outside its body: its path, its query and its headers.

use std::collections::BTreeMap;

use aide::OperationInput;
use axum::extract::{FromRequestParts, Path, RawPathParams};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Uri};
use embercell_vmm_manager::error::Error;
use percent_encoding::percent_decode_str;
use serde::de::value::{Error as ValueError, MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Error as _, IntoDeserializer, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};
use uuid::Uuid;

use crate::Problem;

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

impl OperationInput for Target {}
impl OperationInput for Name {}

pub struct IdempotencyKey(pub Option<String>);

impl<S: Send + Sync> FromRequestParts<S> for IdempotencyKey {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        match parts.headers.get("idempotency-key").map(|value| value.to_str()) {
            None => Ok(Self(None)),
            Some(Ok(key)) if (1..=255).contains(&key.len()) => Ok(Self(Some(key.to_owned()))),
            Some(_) => Err(Problem::invalid("Idempotency-Key", "must be 1 to 255 ASCII characters")),
        }
    }
}

/// The query parameters that are fields of `T`. Others are ignored here, so a handler may take several.
/// A native route refuses a parameter that none of its handler's extractors has.
pub struct Query<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        parse(&parts.uri).map(Self)
    }
}

pub fn parse<T: DeserializeOwned>(uri: &Uri) -> Result<T, Problem> {
    let mut parameters = BTreeMap::<String, Values>::new();
    for (name, value) in pairs(uri)? {
        parameters.entry(name).or_default().0.push(value);
    }
    serde_path_to_error::deserialize(MapDeserializer::new(parameters.into_iter())).map_err(|error| {
        let message = error.inner().to_string();
        // serde reports a missing field on the struct, so the field's name is only in the message.
        match message.strip_prefix("missing field `") {
            Some(name) => Problem::invalid(name.trim_end_matches('`'), "is required"),
            None => Problem::invalid(error.path(), message),
        }
    })
}

/// Returns the decoded names and values, in order.
pub fn pairs(uri: &Uri) -> Result<Vec<(String, String)>, Problem> {
    let query = uri.query().unwrap_or("");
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
        None => Ok(pairs),
    }
}

/// For `deserialize_with`: a list of states, each of which may be repeated or joined by commas.
pub fn states<'de, D, State>(deserializer: D) -> Result<Vec<State>, D::Error>
where
    D: Deserializer<'de>,
    State: Deserialize<'de> + PartialEq,
{
    let mut states = Vec::new();
    for name in Vec::<String>::deserialize(deserializer)?.iter().flat_map(|names| names.split(',')) {
        let state = State::deserialize(IntoDeserializer::<D::Error>::into_deserializer(name))?;
        if !states.contains(&state) {
            states.push(state);
        }
    }
    Ok(states)
}

/// Every value of one parameter. Only a list may have more than one.
///
/// The usual form deserializers do not fit: they cannot repeat a name, or they take an empty value for
/// an absent one, which would make `?tenant=` match every tenant.
#[derive(Default)]
struct Values(Vec<String>);

impl Values {
    fn single(self) -> Result<String, ValueError> {
        let [value] = self.0.try_into().map_err(|_| ValueError::custom("is given twice"))?;
        Ok(value)
    }
}

impl IntoDeserializer<'_> for Values {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! deserialize_numbers {
    ($($method:ident => $visit:ident),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
            visitor.$visit(self.single()?.parse().map_err(ValueError::custom)?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Values {
    type Error = ValueError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
        visitor.visit_string(self.single()?)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
        // Python's HTTP clients send `True`.
        match self.single()?.to_lowercase().as_str() {
            "true" | "1" => visitor.visit_bool(true),
            "false" | "0" => visitor.visit_bool(false),
            _ => Err(ValueError::custom("must be true or false")),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
        visitor.visit_seq(SeqDeserializer::new(self.0.into_iter()))
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
        visitor.visit_unit()
    }

    deserialize_numbers!(deserialize_u32 => visit_u32, deserialize_u64 => visit_u64, deserialize_i64 => visit_i64);

    forward_to_deserialize_any! {
        i8 i16 i32 u8 u16 f32 f64 char str string bytes byte_buf unit unit_struct newtype_struct
        tuple tuple_struct map struct enum identifier
    }
}
