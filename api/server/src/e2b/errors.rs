//! Spells the API's problems as E2B's SDKs expect them.

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use embercell_types::text::printable;
use serde_json::{Value, json};

use crate::Problem;

/// The SDKs recognise a sandbox that has ended by this text.
pub const NOT_FOUND: &str = "The sandbox was not found";

fn is_gone(problem: &Problem) -> bool {
    matches!(problem.code, "sandbox_ended" | "sandbox_paused")
}

fn message(problem: &Problem) -> String {
    printable(&problem.detail, 1000)
}

pub fn control_error(problem: &Problem) -> (StatusCode, Value) {
    let status = match problem.code {
        "sandbox_ended" => StatusCode::NOT_FOUND,
        // To the SDKs, a conflict means that the sandbox is paused already.
        "sandbox_paused" => StatusCode::CONFLICT,
        _ if matches!(problem.status.as_u16(), 409 | 413 | 422) => StatusCode::BAD_REQUEST,
        _ => problem.status,
    };
    (status, json!({"code": status.as_u16(), "message": message(problem), "error_code": problem.code}))
}

/// Replaces `response` with `answer`, and keeps its extensions for the logs.
pub fn replace(response: Response, answer: impl IntoResponse) -> Response {
    (response.into_parts().0.extensions, answer).into_response()
}

pub fn error_response(problem: &Problem, (status, body): (StatusCode, Value)) -> Response {
    match problem.code {
        "rate_limited" | "shutting_down" | "node_unavailable" => {
            (status, [(RETRY_AFTER, "1")], Json(body)).into_response()
        }
        _ => (status, [("should-retry", "false")], Json(body)).into_response(),
    }
}

pub async fn of_control(request: Request, next: Next) -> Response {
    let response = next.run(request).await;
    let Some(problem) = response.extensions().get::<Problem>().cloned() else { return response };
    replace(response, error_response(&problem, control_error(&problem)))
}

/// Returns the Connect protocol's status and error for a problem.
pub fn rpc_error(problem: &Problem) -> (StatusCode, Value) {
    let (status, code) = match (problem.code, problem.status.as_u16()) {
        _ if is_gone(problem) => (502, "unavailable"),
        ("file_exists", _) => (409, "already_exists"),
        ("file_denied", _) | (_, 403) => (403, "permission_denied"),
        ("command_ended", _) | (_, 404) => (404, "not_found"),
        ("stdin_closed", _) => (400, "failed_precondition"),
        ("deadline_exceeded", _) => (504, "deadline_exceeded"),
        ("output_dropped", _) => (500, "data_loss"),
        (_, 401) => (401, "unauthenticated"),
        (_, 429) => (429, "resource_exhausted"),
        (_, 507) => (507, "resource_exhausted"),
        (_, 400..=499) => (400, "invalid_argument"),
        (_, 501) => (501, "unimplemented"),
        (_, 503) => (503, "unavailable"),
        _ => (500, "internal"),
    };
    let message =
        if is_gone(problem) { format!("{NOT_FOUND}: {}", message(problem)) } else { message(problem) };
    (StatusCode::from_u16(status).unwrap_or(problem.status), json!({"code": code, "message": message}))
}
