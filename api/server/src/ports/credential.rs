//! Finds a port's token in a request, and takes it out: a guest never sees the token.

use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, COOKIE, HOST, ORIGIN};
use axum::http::{HeaderMap, HeaderValue, Method};
use embercell_vmm_manager::tenants::secret_of;

use crate::auth::{E2B_KEY_HEADER, bearer_in};
use crate::query::header;

/// The name of the cookie and of the query parameter.
pub const TOKEN_NAME: &str = "embercell_token";
const TOKEN_HEADERS: [&str; 2] = ["embercell-token", "e2b-traffic-access-token"];
/// A page of another guest can plant cookies of the same name.
const MAX_TRIED: usize = 8;

pub struct Credentials {
    pub tokens: Vec<String>,
    pub is_from_query: bool,
}

pub fn cookie(token: &str, scheme: &str) -> String {
    format!(
        "{TOKEN_NAME}={token}; Path=/; HttpOnly; SameSite=Lax{}",
        if scheme == "https" { "; Secure" } else { "" }
    )
}

pub fn is_from_own_origin(headers: &HeaderMap, scheme: &str) -> bool {
    let origin =
        header(headers, ORIGIN.as_str()).and_then(|origin| origin.strip_prefix(scheme)?.strip_prefix("://"));
    origin.is_some() && origin == header(headers, HOST.as_str())
}

/// All guests are of one site, so a browser would let one guest's page use another's cookie.
fn may_use_cookie(request: &Request, scheme: &str) -> bool {
    let headers = request.headers();
    let is_navigation =
        request.method() == Method::GET && header(headers, "sec-fetch-dest") == Some("document");
    match header(headers, "sec-fetch-site") {
        Some(site) => matches!(site, "same-origin" | "none") || is_navigation,
        None => !headers.contains_key(ORIGIN) || is_from_own_origin(headers, scheme),
    }
}

/// The values of the pairs that are tokens, and the other pairs as they were.
fn split_tokens<'a>(pairs: impl Iterator<Item = &'a str>) -> (Vec<String>, Vec<&'a str>) {
    let mut tokens = Vec::new();
    let mut others = Vec::new();
    for pair in pairs {
        match pair.split_once('=') {
            Some((TOKEN_NAME, token)) => tokens.push(token.to_owned()),
            _ => others.push(pair),
        }
    }
    (tokens, others)
}

impl Credentials {
    pub fn take_from(request: &mut Request, scheme: &str) -> Self {
        let may_use_cookie = may_use_cookie(request, scheme);
        let uri = request.uri().clone();
        let (mut tokens, others) = split_tokens(uri.query().into_iter().flat_map(|query| query.split('&')));
        let is_from_query = !tokens.is_empty();
        let rest = if others.is_empty() {
            uri.path().to_owned()
        } else {
            format!("{}?{}", uri.path(), others.join("&"))
        };
        *request.uri_mut() = rest.parse().unwrap_or_default();

        let headers = request.headers_mut();
        tokens.extend(
            TOKEN_HEADERS.iter().filter_map(|name| Some(headers.remove(*name)?.to_str().ok()?.to_owned())),
        );
        let cookies = headers.get_all(COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
        let cookies = Vec::from_iter(cookies).join(";");
        let (from_cookies, others) = split_tokens(cookies.split(';').map(str::trim));
        let has_cookie = !from_cookies.is_empty();
        if has_cookie {
            headers.remove(COOKIE);
            if let Some(others) =
                HeaderValue::try_from(others.join("; ")).ok().filter(|others| !others.is_empty())
            {
                headers.insert(COOKIE, others);
            }
        }
        // If the token came another way, this header is passed to the guest, unless it holds an API key.
        if let Some(given) = bearer_in(headers).map(String::from) {
            let is_ours = tokens.is_empty() && !has_cookie;
            if is_ours || tokens.contains(&given) || secret_of(&given).is_some() {
                headers.remove(AUTHORIZATION);
            }
            tokens.extend(is_ours.then_some(given));
        }
        if header(headers, E2B_KEY_HEADER).and_then(secret_of).is_some() {
            headers.remove(E2B_KEY_HEADER);
        }
        tokens.extend(from_cookies.into_iter().filter(|_| may_use_cookie));
        tokens.truncate(MAX_TRIED);
        Self { tokens, is_from_query }
    }
}
