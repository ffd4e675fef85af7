//! The log, on standard error: lines for people, or one flat JSON object a line.

use std::{fmt, io};

use anyhow::{Result, anyhow};
use embercell_policy::config::LogFormat;
use serde_json::{Map, Value, json};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{JsonFields, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, FormattedFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

/// `EMBERCELL_LOG` overrides `usual_level`.
pub fn begin(usual_level: Level, format: LogFormat) -> Result<()> {
    let level = std::env::var("EMBERCELL_LOG").map_or(Ok(usual_level), |name| name.parse());
    let level = level.map_err(|error| anyhow!("EMBERCELL_LOG: {error}"))?;
    // A library's debugging lines may quote what it carries.
    let filter = Targets::new()
        .with_default(LevelFilter::from(level.min(Level::WARN)))
        .with_target("embercell", level);
    // A log that cannot be written must not stop the server.
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let registry = tracing_subscriber::registry().with(filter);
    match format {
        LogFormat::Text => registry.with(lines.with_target(false)).init(),
        LogFormat::Json => registry.with(lines.fmt_fields(JsonFields::new()).event_format(FlatJson)).init(),
    }
    Ok(())
}

/// The library's own JSON nests a span's fields, so a search for an id would have to look in two places.
struct FlatJson;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for FlatJson {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut line = Map::new();
        let mut add =
            |fields: &str| line.extend(serde_json::from_str::<Map<_, _>>(fields).unwrap_or_default());
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            add(span.extensions().get::<FormattedFields<JsonFields>>().map_or("", |fields| fields));
        }
        let mut own = String::new();
        context.format_fields(Writer::new(&mut own), event)?;
        add(&own);
        line.insert("time".into(), json!(format!("{:.6}", jiff::Timestamp::now())));
        line.insert("level".into(), json!(event.metadata().level().as_str().to_ascii_lowercase()));
        writeln!(writer, "{}", Value::Object(line))
    }
}
