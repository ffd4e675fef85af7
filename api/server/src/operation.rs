//! One route: its handler, and what the OpenAPI document says of it.

use std::sync::Arc;

use axum::handler::Handler;
use axum::routing::{MethodFilter, MethodRouter, on};
use embercell_vmm_manager::task::Service;
use schemars::{JsonSchema, Schema, SchemaGenerator};

pub const METRICS_TYPE: &str = "application/openmetrics-text";

#[derive(Clone, Copy)]
pub enum Verb {
    Get,
    Post,
    Put,
    Patch,
    Delete,
}

impl Verb {
    pub fn spelled(self) -> (&'static str, MethodFilter) {
        match self {
            Self::Get => ("get", MethodFilter::GET),
            Self::Post => ("post", MethodFilter::POST),
            Self::Put => ("put", MethodFilter::PUT),
            Self::Patch => ("patch", MethodFilter::PATCH),
            Self::Delete => ("delete", MethodFilter::DELETE),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Content {
    Json(fn(&mut SchemaGenerator) -> Schema),
    /// A body that may be left out.
    OptionalJson(fn(&mut SchemaGenerator) -> Schema),
    Bytes,
    Events,
    Metrics,
    Nothing,
}

pub fn json<T: JsonSchema>() -> Content {
    Content::Json(SchemaGenerator::subschema_for::<T>)
}

pub fn optional_json<T: JsonSchema>() -> Content {
    Content::OptionalJson(SchemaGenerator::subschema_for::<T>)
}

/// In the query, but for the two that are headers.
#[derive(Clone, Copy)]
pub enum Parameter {
    Wait,
    Limit,
    Labels,
    States,
    SandboxStates,
    /// The only one that is required.
    Path,
    Text(&'static str),
    Id(&'static str),
    Number(&'static str),
    Flag(&'static str),
    Time(&'static str),
    IdempotencyKey,
    LastEventId,
}

pub struct Operation {
    /// Clients that are generated take their methods' names from it, so it never changes.
    pub id: &'static str,
    pub verb: Verb,
    pub route: &'static str,
    pub summary: &'static str,
    pub parameters: Vec<Parameter>,
    pub body: Content,
    pub answers: Vec<(u16, Content)>,
    pub handler: MethodRouter<Arc<Service>>,
}

impl Operation {
    pub fn new<T: 'static>(
        id: &'static str,
        verb: Verb,
        route: &'static str,
        handler: impl Handler<T, Arc<Service>>,
    ) -> Self {
        let handler = on(verb.spelled().1, handler);
        let (parameters, answers) = Default::default();
        Self { id, verb, route, summary: "", parameters, body: Content::Nothing, answers, handler }
    }

    /// As the document has it.
    pub fn path(&self) -> String {
        self.route.replace("{*", "{")
    }

    pub fn does(self, summary: &'static str) -> Self {
        Self { summary, ..self }
    }

    pub fn takes(mut self, parameters: &[Parameter]) -> Self {
        self.parameters.extend(parameters);
        self
    }

    pub fn reads(self, body: Content) -> Self {
        Self { body, ..self }
    }

    pub fn answers(mut self, status: u16, content: Content) -> Self {
        self.answers.push((status, content));
        self
    }

    /// For what is done within the wait, or else goes on.
    pub fn waits_for(self, content: Content) -> Self {
        self.takes(&[Parameter::Wait]).answers(200, content).answers(202, content)
    }

    pub fn lists(self, page: Content) -> Self {
        self.takes(&[Parameter::Text("cursor"), Parameter::Limit]).answers(200, page)
    }
}
