//! Answers a registry's challenge, with a password or with a token that the password buys.

use std::io;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use embercell_images::rejection::Cause;
use embercell_types::image::Credentials;
use http_auth::ChallengeParser;
use hyper::header::{HeaderValue, WWW_AUTHENTICATE};
use hyper::{HeaderMap, StatusCode};
use serde_json::Value;
use url::Url;

use super::transport::{Answer, Transport};

fn sensitive(text: String) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// The `Authorization` to try, if there is any.
pub async fn answer_challenge(
    transport: &Transport,
    refusal: &Answer,
    repository: &str,
    credentials: Option<&Credentials>,
) -> io::Result<Option<HeaderValue>> {
    let basic = credentials.and_then(|Credentials { username, password }| {
        sensitive(format!("Basic {}", STANDARD.encode(format!("{username}:{password}"))))
    });
    let Some(url) = refusal.header(WWW_AUTHENTICATE).and_then(|text| token_url(text, repository)) else {
        return Ok(basic);
    };
    let service = url.host_str().unwrap_or_default().to_owned();
    let answer = transport.get(url, &HeaderMap::new(), basic).await?;
    match answer.status() {
        status if status.is_success() => {
            let grant = answer.json().await?;
            let token =
                ["token", "access_token"].map(|field| &grant[field]).into_iter().find_map(Value::as_str);
            Ok(token.and_then(|token| sensitive(format!("Bearer {token}"))))
        }
        StatusCode::TOO_MANY_REQUESTS => Err(Cause::RateLimited
            .because(format_args!("the token service {service} limits the rate of requests"))),
        status if status.is_server_error() => {
            Err(Cause::Unreachable.because(format_args!("the token service {service} answers {status}")))
        }
        _ => Ok(None),
    }
}

/// For another registry that a redirect led to, where the repository may have another name.
pub async fn anonymous_token(transport: &Transport, refusal: &Answer) -> io::Result<Option<HeaderValue>> {
    // The path is /v2/REPOSITORY/KIND/NAME.
    match refusal.url.path().strip_prefix("/v2/").and_then(|rest| rest.rsplitn(3, '/').nth(2)) {
        Some(repository) => answer_challenge(transport, refusal, repository, None).await,
        None => Ok(None),
    }
}

/// It asks to pull the one repository, whatever scope the challenge suggests.
fn token_url(challenges: &str, repository: &str) -> Option<Url> {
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
        .append_pair("scope", &format!("repository:{repository}:pull"));
    Some(url)
}
