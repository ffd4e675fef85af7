//! Typed request and response bodies, and how they and the other extractors appear in the OpenAPI document.

use aide::generate::GenContext;
use aide::openapi::{self, MediaType, Operation, RequestBody, SchemaObject};
use aide::operation::{ParamLocation, add_parameters, parameters_from_schema, set_body};
use aide::{OperationInput, OperationOutput};
use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Serialize;
use serde_json::Value;

use crate::body::JsonBody;
use crate::query::{IdempotencyKey, Query};
use crate::relay::{Relay, Relayable};
use crate::{Payload, Problem};

pub const BYTES: &str = "application/octet-stream";
pub const EVENTS: &str = "text/event-stream";
const JSON: &str = "application/json";

/// A JSON response with the status `DONE`, or `PENDING` if the work goes on after the wait.
pub struct Reply<T, const DONE: u16, const PENDING: u16 = DONE> {
    body: T,
    is_done: bool,
    header: Option<(HeaderName, String)>,
}

pub type Created<T> = Reply<T, 201>;
pub type CreatedOrAccepted<T> = Reply<T, 201, 202>;
pub type DoneOrAccepted<T> = Reply<T, 200, 202>;

impl<T> Created<T> {
    pub fn created(body: T) -> Self {
        Self::new(true, body)
    }
}

impl<T, const DONE: u16, const PENDING: u16> Reply<T, DONE, PENDING> {
    pub fn new(is_done: bool, body: T) -> Self {
        Self { body, is_done, header: None }
    }

    pub fn with_header(self, name: HeaderName, value: String) -> Self {
        Self { header: Some((name, value)), ..self }
    }
}

impl<T: Serialize, const DONE: u16, const PENDING: u16> IntoResponse for Reply<T, DONE, PENDING> {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(if self.is_done { DONE } else { PENDING }).unwrap_or_default();
        (status, self.header.map(|header| [header]), Json(self.body)).into_response()
    }
}

impl<T: JsonSchema, const DONE: u16, const PENDING: u16> OperationOutput for Reply<T, DONE, PENDING> {
    type Inner = T;

    fn inferred_responses(
        context: &mut GenContext,
        operation: &mut Operation,
    ) -> Vec<(Option<openapi::StatusCode>, openapi::Response)> {
        let response = Json::<T>::operation_response(context, operation).unwrap_or_default();
        [DONE, PENDING].map(|status| (Some(openapi::StatusCode::Code(status)), response.clone())).into()
    }
}

impl<T: JsonSchema, const IS_REQUIRED: bool> OperationInput for JsonBody<T, IS_REQUIRED> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        let content =
            [media(JSON, Some(request_schema(context, SchemaGenerator::subschema_for::<T>)))].into();
        set_body(
            context,
            operation,
            RequestBody { content, required: IS_REQUIRED, ..RequestBody::default() },
        );
    }
}

impl<T: JsonSchema, const IS_REQUIRED: bool> OperationInput for Relayable<T, IS_REQUIRED> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        JsonBody::<T, IS_REQUIRED>::operation_input(context, operation);
    }
}

impl OperationInput for Payload {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        let content = [media(BYTES, None)].into();
        set_body(context, operation, RequestBody { content, ..RequestBody::default() });
    }
}

impl<T: JsonSchema> OperationInput for Query<T> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        let mut schema = request_schema(context, T::json_schema);
        // A query cannot say `null`: an optional parameter is left out.
        let properties = schema.get_mut("properties").and_then(Value::as_object_mut);
        for property in properties.into_iter().flat_map(|properties| properties.values_mut()) {
            if let Some(property) = property.as_object_mut() {
                property.retain(|_, value| !value.is_null());
                if let Some(kind) = property.get("type").and_then(|kinds| kinds.get(0)).cloned() {
                    property.insert("type".into(), kind);
                }
            }
        }
        describe_parameters(context, operation, ParamLocation::Query, schema);
    }
}

impl OperationInput for IdempotencyKey {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        let schema = json_schema!({"properties": {"Idempotency-Key": {"type": "string", "minLength": 1, "maxLength": 255}}});
        describe_parameters(context, operation, ParamLocation::Header, schema);
    }
}

/// Adds a parameter for each property of `schema`.
pub fn describe_parameters(
    context: &mut GenContext,
    operation: &mut Operation,
    location: ParamLocation,
    schema: Schema,
) {
    let parameters = parameters_from_schema(context, schema, location);
    add_parameters(context, operation, parameters);
}

/// A field that may be `null` is optional in a request and always present in a response, so requests need
/// a generator of their own. A type that goes both ways keeps the request's schema, which responses meet too.
fn request_schema(context: &mut GenContext, make: fn(&mut SchemaGenerator) -> Schema) -> Schema {
    let mut generator = context.schema.settings().clone().for_deserialize().into_generator();
    let schema = make(&mut generator);
    context.schema.definitions_mut().extend(generator.take_definitions(true));
    schema
}

/// Returns an entry for the `content` of a request or a response.
pub fn media(media_type: &str, schema: Option<Schema>) -> (String, MediaType) {
    let binary = (media_type == BYTES).then(|| json_schema!({"type": "string", "format": "binary"}));
    let schema =
        schema.or(binary).map(|json_schema| SchemaObject { json_schema, example: None, external_docs: None });
    (media_type.to_owned(), MediaType { schema, ..MediaType::default() })
}

#[derive(Serialize, JsonSchema)]
pub struct StdinProgress {
    /// Of the whole input so far.
    pub size_bytes: u64,
}

/// A body of bytes that is not read until the handler knows which node takes it.
pub struct Streamed(pub Relay);

impl<S: Send + Sync> FromRequest<S> for Streamed {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        Ok(Self(Relay(request)))
    }
}

impl OperationInput for Streamed {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        Payload::operation_input(context, operation);
    }
}
