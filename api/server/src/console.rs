//! The status page's files. They hold no data: the page asks for a key, and calls the API with it.

use std::sync::Arc;

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::Redirect;
use axum::routing::get;
use embercell_vmm_manager::daemon::Daemon;

/// The page shows what guests print. With no policy for trusted types, no string can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! embedded {
    ($name:literal, $kind:expr) => {
        (concat!("/ui/", $name), $kind, include_str!(concat!("../status-page/", $name)))
    };
}

const FILES: [(&str, &str, &str); 11] = [
    ("/ui/", "text/html; charset=utf-8", include_str!("../status-page/index.html")),
    embedded!("style.css", "text/css; charset=utf-8"),
    embedded!("icon.svg", "image/svg+xml"),
    embedded!("api.js", SCRIPT),
    embedded!("detail.js", SCRIPT),
    embedded!("elements.js", SCRIPT),
    embedded!("host.js", SCRIPT),
    embedded!("main.js", SCRIPT),
    embedded!("nodes.js", SCRIPT),
    embedded!("plot.js", SCRIPT),
    embedded!("work.js", SCRIPT),
];

pub fn router() -> Router<Arc<Daemon>> {
    let router = Router::new().route("/ui", get(async || Redirect::temporary("ui/")));
    FILES.into_iter().fold(router, |router, (path, kind, content)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "no-referrer"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, content)))
    })
}
