//! The query parameters that several routes share. A field's name is the parameter's name.

use std::time::Duration;

use embercell_types::moment;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// How long the routes of sandboxes wait for what they start, unless the caller says otherwise.
pub const SANDBOX_WAIT: Duration = Duration::from_secs(60);
const MAX_WAIT_SECONDS: f64 = 86_400.0;
const MAX_PAGE: u32 = 1000;
const DEFAULT_PAGE: u32 = 50;

#[derive(Deserialize, JsonSchema)]
pub struct Wait {
    #[serde(default, deserialize_with = "seconds")]
    #[schemars(with = "Option<serde_json::Number>", range(min = 0, max = MAX_WAIT_SECONDS))]
    wait: Option<Duration>,
}

impl Wait {
    pub fn or(&self, default: Duration) -> Duration {
        self.wait.unwrap_or(default)
    }

    pub fn or_zero(&self) -> Duration {
        self.or(Duration::ZERO)
    }
}

fn seconds<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    match String::deserialize(deserializer)?.parse() {
        Ok(seconds) if (0.0..=MAX_WAIT_SECONDS).contains(&seconds) => {
            Ok(Some(Duration::from_secs_f64(seconds)))
        }
        _ => Err(Error::custom(format!("must be a number of seconds from 0 to {MAX_WAIT_SECONDS}"))),
    }
}

#[derive(Deserialize, JsonSchema)]
#[schemars(bound = "")]
pub struct Paging<Cursor> {
    #[schemars(with = "Option<String>")]
    pub cursor: Option<Cursor>,
    #[serde(default = "default_page", deserialize_with = "page_size")]
    #[schemars(range(min = 1, max = MAX_PAGE))]
    pub limit: u32,
}

fn default_page() -> u32 {
    DEFAULT_PAGE
}

fn page_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        limit @ 1..=MAX_PAGE => Ok(limit),
        _ => Err(Error::custom(format!("must be from 1 to {MAX_PAGE}"))),
    }
}

#[derive(Deserialize, JsonSchema)]
pub struct OfTenant {
    pub tenant: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct OfOwner {
    pub owner: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(bound = "State: Deserialize<'de> + PartialEq")]
#[schemars(bound = "State: JsonSchema")]
pub struct Filters<State> {
    #[serde(default, rename = "label", deserialize_with = "labels")]
    #[schemars(with = "Vec<String>", inner(pattern("=")))]
    pub labels: Vec<(String, String)>,
    #[serde(default, rename = "state", deserialize_with = "crate::query::states")]
    pub states: Vec<State>,
    pub tenant: Option<String>,
    pub owner: Option<String>,
}

fn labels<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(String, String)>, D::Error> {
    let split = |label: String| match label.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => Err(Error::custom("must be NAME=VALUE")),
    };
    Vec::deserialize(deserializer)?.into_iter().map(split).collect()
}

#[derive(Deserialize, JsonSchema)]
pub struct Offset {
    pub offset: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
pub struct ReadOutput {
    pub offset: Option<u64>,
    #[serde(default)]
    pub follow: bool,
}

#[derive(Deserialize, JsonSchema)]
pub struct WriteStdin {
    pub offset: Option<u64>,
    #[serde(default)]
    pub close: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline, extend("examples" = ["2030-01-31", "2030-01-31T12:00:00Z"]))]
pub struct Time(#[schemars(with = "String")] pub Timestamp);

impl TryFrom<String> for Time {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        moment::parse(&text).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use embercell_types::record::State;
    use serde::de::DeserializeOwned;

    use super::*;
    use crate::{Problem, query};

    fn parse<T: DeserializeOwned>(query: &str) -> Result<T, Problem> {
        query::parse(&format!("/?{query}").parse().unwrap())
    }

    fn refused<T: DeserializeOwned>(query: &str, name: &str, why: &str) {
        let problem = parse::<T>(query).err().unwrap();
        assert_eq!((problem.code, problem.field.as_deref()), ("invalid_field", Some(name)));
        assert!(problem.detail.contains(why), "{}", problem.detail);
    }

    #[test]
    fn lists_repeat_and_an_empty_value_is_kept() {
        let filters: Filters<State> =
            parse("label=a=1&state=queued,running&label=b=&state=queued&tenant=").unwrap();
        assert_eq!(filters.labels, [("a".into(), "1".into()), ("b".into(), String::new())]);
        assert_eq!(filters.states, [State::Queued, State::Running]);
        assert_eq!((filters.tenant.as_deref(), filters.owner), (Some(""), None));
        assert!(parse::<WriteStdin>("close=True").unwrap().close);
    }

    #[test]
    fn a_bad_parameter_is_refused_by_name() {
        #[derive(Deserialize)]
        struct Required {
            #[serde(rename = "path")]
            _path: String,
        }
        refused::<Required>("user=a", "path", "is required");
        refused::<OfTenant>("tenant=a&tenant=b", "tenant", "is given twice");
        refused::<OfTenant>("tenant=%ff", "tenant", "is not UTF-8");
        refused::<Wait>("wait=NaN", "wait", "from 0 to 86400");
        refused::<Paging<u64>>("limit=1001", "limit", "from 1 to 1000");
        refused::<Paging<uuid::Uuid>>("cursor=x", "cursor", "");
        refused::<WriteStdin>("close=yes", "close", "true or false");
        refused::<Offset>("offset=-1", "offset", "invalid digit");
        refused::<Filters<State>>("label=a", "label", "NAME=VALUE");
        refused::<Filters<State>>("state=queued,x", "state", "unknown variant");
        refused::<Filters<State>>(&"label=a=b&".repeat(101), "label", "at most 100");
    }
}
