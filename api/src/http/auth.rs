//! Turns a bearer key into the caller that handlers act for.

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use embercell_vmm_manager::task;

use super::{App, Problem};

pub async fn require_key(State(service): App, mut request: Request, next: Next) -> Result<Response, Problem> {
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let key = match header.and_then(|header| header.split_once(' ')) {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case("bearer") => key.trim(),
        _ => {
            return Err(Problem::unauthorized(
                "send `Authorization: Bearer KEY`; `embercell keys create` makes a key",
            ));
        }
    };
    let caller = service.store().authenticate(key).await.map_err(task::Error::from)?;
    request.extensions_mut().insert(caller.ok_or_else(|| Problem::unauthorized("this key is not valid"))?);
    Ok(next.run(request).await)
}
