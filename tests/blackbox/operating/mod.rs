//! What an operator watches and changes while the server runs.

mod logs;
mod metrics;
mod readiness;
mod reload;
mod status_page;
