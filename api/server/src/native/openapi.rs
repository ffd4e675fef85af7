//! Makes the OpenAPI document from the routes' descriptions.

use aide::generate::{GenContext, in_context};
use aide::openapi::{self, Operation, Parameter, ReferenceOr};
use aide::operation::ParamLocation;
use axum::http::StatusCode;
use schemars::generate::SchemaSettings;
use schemars::json_schema;
use serde_json::{Value, json};

use super::content::describe_parameters;
use super::routes::Description;
use crate::problem::{self, Report};

/// Generated clients take parameters by position, so the released ones keep this order. Others follow them.
const PARAMETER_ORDER: &str = "Idempotency-Key wait path user label state catalog tenant owner action node \
    since until oldest_first cursor limit offset follow attempt close depth mode recursive";

/// `open` are the routes that need no key.
pub fn document(
    open: impl Iterator<Item = Description>,
    guarded: impl Iterator<Item = Description>,
) -> Value {
    in_context(|context| {
        let settings = SchemaSettings::draft2020_12()
            .with(|settings| settings.definitions_path = "/components/schemas".into());
        context.schema = settings.for_serialize().into();
        let mut paths = json!({});
        let open = open.map(|route| (route, json!([])));
        for (route, security) in open.chain(guarded.map(|route| (route, json!([{"key": []}])))) {
            let path = route.path.replace("{*", "{");
            let entry = &mut paths[&path][route.method];
            *entry = json!(operation(context, &path, route));
            entry["security"] = security;
        }
        let problem = json!({problem::MEDIA_TYPE: {"schema": context.schema.subschema_for::<Report>()}});
        json!({
            "openapi": "3.1.0",
            "info": {
                "title": "Embercell",
                "version": env!("CARGO_PKG_VERSION"),
                "description": "Runs untrusted code in microVMs. Responses may gain fields, and enumerations values.",
            },
            "paths": paths,
            "components": {
                "schemas": context.schema.take_definitions(true),
                "responses": {"Problem": {"description": "The request was not carried out", "content": problem}},
                "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            },
        })
    })
}

fn operation(context: &mut GenContext, path: &str, route: Description) -> Operation {
    let mut operation = Operation {
        operation_id: Some(route.id.into()),
        summary: Some(route.summary.into()),
        ..Operation::default()
    };
    for name in path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')) {
        let schema = match name {
            "id" => json!({"type": "string", "format": "uuid"}),
            _ => json!({"type": "string", "minLength": 1}),
        };
        let schema = json_schema!({"properties": {name: schema}, "required": [name]});
        describe_parameters(context, &mut operation, ParamLocation::Path, schema);
    }
    (route.inputs)(context, &mut operation);
    operation.parameters.sort_by_key(|parameter| parameter.as_item().map(position));

    let inferred = (route.outputs)(context, &mut operation);
    let responses = &mut operation.responses.get_or_insert_default().responses;
    for (status, mut response) in inferred.into_iter().chain(route.other_responses) {
        let Some(status @ openapi::StatusCode::Code(code)) = status else { continue };
        let reason = StatusCode::from_u16(code).ok().and_then(|code| code.canonical_reason());
        response.description = reason.unwrap_or_default().into();
        responses.insert(status, ReferenceOr::Item(response));
    }
    for class in [4, 5] {
        responses
            .insert(openapi::StatusCode::Range(class), ReferenceOr::ref_("#/components/responses/Problem"));
    }
    operation
}

fn position(parameter: &Parameter) -> usize {
    if matches!(parameter, Parameter::Path { .. }) {
        return 0;
    }
    let name = &parameter.parameter_data_ref().name;
    1 + PARAMETER_ORDER.split(' ').take_while(|released| released != name).count()
}
