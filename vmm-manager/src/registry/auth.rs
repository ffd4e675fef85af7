//! Answers a registry's challenge, with a password or with a token that the password buys.

use std::io;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use embercell_images::reference::Reference;
use embercell_images::rejection::Cause;
use http_auth::ChallengeParser;
use hyper::HeaderMap;
use hyper::header::{HeaderValue, WWW_AUTHENTICATE};
use serde_json::Value;
use url::Url;

use super::transport::{Answer, Transport};
use crate::image::Credentials;

fn sensitive(text: String) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// The `Authorization` to try, if there is any.
pub async fn answer_challenge(
    transport: &Transport,
    refusal: &Answer,
    reference: &Reference,
    credentials: Option<&Credentials>,
) -> io::Result<Option<HeaderValue>> {
    let basic = credentials.and_then(|Credentials { username, password }| {
        sensitive(format!("Basic {}", STANDARD.encode(format!("{username}:{password}"))))
    });
    let Some(url) = refusal.header(WWW_AUTHENTICATE).and_then(|text| token_url(text, reference)) else {
        return Ok(basic);
    };
    let answer = transport.get(url, &HeaderMap::new(), basic).await?;
    match answer.status() {
        status if status.is_success() => {
            let grant = answer.json().await?;
            let token =
                ["token", "access_token"].map(|field| &grant[field]).into_iter().find_map(Value::as_str);
            Ok(token.and_then(|token| sensitive(format!("Bearer {token}"))))
        }
        status if status.is_server_error() || status == 429 => Err(Cause::Unreachable
            .because(format_args!("the token service of {} answers {status}", reference.registry))),
        _ => Ok(None),
    }
}

/// It asks to pull the one repository, whatever scope the challenge suggests.
fn token_url(challenges: &str, reference: &Reference) -> Option<Url> {
    let bearer = ChallengeParser::new(challenges)
        .map_while(Result::ok)
        .find(|one| one.scheme.eq_ignore_ascii_case("bearer"))?;
    let parameter = |name: &str| {
        bearer
            .params
            .iter()
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.to_unescaped())
    };
    let mut url = Url::parse(&parameter("realm")?).ok()?;
    url.query_pairs_mut()
        .extend_pairs(parameter("service").map(|service| ("service", service)))
        .append_pair("scope", &format!("repository:{}:pull", reference.repository));
    Some(url)
}
