//! The OpenAPI document. It is made from the routes and from their types, so it cannot fall behind them.

use std::sync::LazyLock;

use axum::http::StatusCode;
use embercell_types::record::State;
use embercell_types::sandbox::SandboxState;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::operation::{Content, METRICS_TYPE, Operation, Parameter};
use crate::problem::{self, Report};
use crate::query::{MAX_PAGE, MAX_WAIT_SECONDS};
use crate::routes;

pub static DOCUMENT: LazyLock<Value> = LazyLock::new(document);

/// A field that may be `null` is optional in a request, and always there in a response.
struct Schemas {
    requests: SchemaGenerator,
    responses: SchemaGenerator,
}

fn document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut schemas = Schemas {
        requests: settings.clone().for_deserialize().into(),
        responses: settings.for_serialize().into(),
    };
    let mut paths = json!({});
    for (operations, security) in [(routes::open(), json!([])), (routes::guarded(), json!([{"key": []}]))] {
        for operation in operations {
            paths[operation.path()][operation.verb.spelled().0] =
                describe(&operation, &security, &mut schemas);
        }
    }
    let problem = json!({problem::MEDIA_TYPE: {"schema": schemas.responses.subschema_for::<Report>()}});
    // A type that goes both ways keeps the request's schema, which its responses meet too.
    let mut types = schemas.responses.take_definitions(true);
    types.extend(schemas.requests.take_definitions(true));
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Embercell",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Runs untrusted code in microVMs. Responses may gain fields, and enumerations values.",
        },
        "paths": paths,
        "components": {
            "schemas": types,
            "responses": {"Problem": {"description": "The request was not carried out", "content": problem}},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    })
}

fn describe(operation: &Operation, security: &Value, schemas: &mut Schemas) -> Value {
    let path = operation.path();
    let in_path = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')).map(|name| {
        let schema = if name == "id" {
            json!({"type": "string", "format": "uuid"})
        } else {
            json!({"type": "string", "minLength": 1})
        };
        json!({"name": name, "in": "path", "required": true, "schema": schema})
    });
    let others = operation.parameters.iter().map(|one| parameter(*one, &mut schemas.requests));
    let problem = json!({"$ref": "#/components/responses/Problem"});
    let mut described = json!({
        "operationId": operation.id,
        "summary": operation.summary,
        "security": security,
        "parameters": Vec::from_iter(in_path.chain(others)),
        "responses": {"4XX": problem, "5XX": problem},
    });
    if let Some(content) = media(operation.body, &mut schemas.requests) {
        described["requestBody"] =
            json!({"required": matches!(operation.body, Content::Json(_)), "content": content});
    }
    for (status, content) in &operation.answers {
        let response = &mut described["responses"][status.to_string()];
        response["description"] =
            json!(StatusCode::from_u16(*status).ok().and_then(|status| status.canonical_reason()));
        if let Some(content) = media(*content, &mut schemas.responses) {
            response["content"] = content;
        }
    }
    described
}

fn media(content: Content, generator: &mut SchemaGenerator) -> Option<Value> {
    Some(match content {
        Content::Json(schema) | Content::OptionalJson(schema) => {
            json!({"application/json": {"schema": schema(generator)}})
        }
        Content::Bytes => {
            json!({"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}})
        }
        Content::Events => json!({"text/event-stream": {}}),
        Content::Metrics => json!({METRICS_TYPE: {}}),
        Content::Nothing => return None,
    })
}

fn parameter(parameter: Parameter, generator: &mut SchemaGenerator) -> Value {
    let (name, schema) = match parameter {
        Parameter::Wait => ("wait", json!({"type": "number", "minimum": 0, "maximum": MAX_WAIT_SECONDS})),
        Parameter::Limit => ("limit", json!({"type": "integer", "minimum": 1, "maximum": MAX_PAGE})),
        Parameter::Labels => ("label", json!({"type": "array", "items": {"type": "string", "pattern": "="}})),
        Parameter::States => ("state", json!({"type": "array", "items": generator.subschema_for::<State>()})),
        Parameter::SandboxStates => {
            ("state", json!({"type": "array", "items": generator.subschema_for::<SandboxState>()}))
        }
        Parameter::Path => ("path", json!({"type": "string", "minLength": 1})),
        Parameter::Text(name) => (name, json!({"type": "string"})),
        Parameter::Id(name) => (name, json!({"type": "string", "format": "uuid"})),
        Parameter::Number(name) => (name, json!({"type": "integer", "minimum": 0})),
        Parameter::Flag(name) => (name, json!({"type": "boolean"})),
        Parameter::Time(name) => {
            (name, json!({"type": "string", "examples": ["2030-01-31", "2030-01-31T12:00:00Z"]}))
        }
        Parameter::IdempotencyKey => {
            ("Idempotency-Key", json!({"type": "string", "minLength": 1, "maxLength": 255}))
        }
        Parameter::LastEventId => ("Last-Event-ID", json!({"type": "string"})),
    };
    let is_header = matches!(parameter, Parameter::IdempotencyKey | Parameter::LastEventId);
    let (place, required) =
        (if is_header { "header" } else { "query" }, matches!(parameter, Parameter::Path));
    json!({"name": name, "in": place, "required": required, "schema": schema})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_committed_document_is_the_one_that_is_served() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/openapi.json");
        let served = format!("{:#}\n", *DOCUMENT);
        if std::env::var_os("WRITE_OPENAPI").is_some() {
            std::fs::write(path, &served).unwrap();
        }
        assert!(std::fs::read_to_string(path).unwrap() == served, "it has drifted: run `make openapi`");
    }
}
