//! A list of routes, from which both the router and the OpenAPI document are made.
//!
//! A route's parameters, body and responses are those of its handler's signature.

use std::sync::{Arc, LazyLock};

use aide::generate::{GenContext, in_context};
use aide::openapi::{self, Operation, Parameter};
use aide::operation::OperationHandler;
use aide::{OperationInput, OperationOutput};
use axum::Router;
use axum::extract::Request;
use axum::handler::Handler;
use axum::middleware::{Next, from_fn};
use axum::routing::{MethodRouter, delete, get, patch, post, put};

use super::content::media;
use crate::{Problem, query};

type Responses = Vec<(Option<openapi::StatusCode>, openapi::Response)>;

/// What the document says of a route. Its schemas are made only when they are needed.
pub struct Description {
    pub method: &'static str,
    pub path: &'static str,
    pub id: &'static str,
    pub summary: &'static str,
    pub inputs: fn(&mut GenContext, &mut Operation),
    pub outputs: fn(&mut GenContext, &mut Operation) -> Responses,
    /// Those that the handler's return type does not show.
    pub other_responses: Responses,
}

pub struct Routes<S>(Vec<(Description, MethodRouter<S>)>);

macro_rules! methods {
    ($($method:ident),*) => {$(
        pub fn $method<H, T, I, O>(mut self, path: &'static str, handler: H) -> Self
        where
            H: Handler<T, S> + OperationHandler<I, O>,
            T: 'static,
            I: OperationInput,
            O: OperationOutput,
        {
            let description = Description {
                method: stringify!($method),
                path,
                id: "",
                summary: "",
                inputs: I::operation_input,
                outputs: O::inferred_responses,
                other_responses: Vec::new(),
            };
            self.0.push((description, $method(handler)));
            self
        }
    )*};
}

impl<S: Clone + Send + Sync + 'static> Routes<S> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    methods!(get, post, put, patch, delete);

    /// Names the last route. Generated clients take their methods' names from `id`, so it never changes.
    pub fn named(mut self, id: &'static str, summary: &'static str) -> Self {
        if let Some((description, _)) = self.0.last_mut() {
            description.id = id;
            description.summary = summary;
        }
        self
    }

    /// Documents a response of the last route, for a handler that returns a plain `Response`.
    pub fn responds(mut self, status: u16, media_type: Option<&str>) -> Self {
        if let Some((description, _)) = self.0.last_mut() {
            let content = media_type.map(|media_type| media(media_type, None)).into_iter().collect();
            let response = openapi::Response { content, ..Default::default() };
            description.other_responses.push((Some(openapi::StatusCode::Code(status)), response));
        }
        self
    }

    pub fn merge(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    pub fn descriptions(self) -> impl Iterator<Item = Description> {
        self.0.into_iter().map(|(description, _)| description)
    }

    /// Returns a router that ignores unknown query parameters.
    pub fn lenient_router(self) -> Router<S> {
        self.0
            .into_iter()
            .fold(Router::new(), |router, (description, handler)| router.route(description.path, handler))
    }

    /// Returns a router that refuses a query parameter which the handler does not take, such as a misspelt one.
    pub fn router(self) -> Router<S> {
        self.0.into_iter().fold(Router::new(), |router, (Description { path, inputs, .. }, handler)| {
            let known = Arc::new(LazyLock::new(move || query_names(inputs)));
            let check = move |request: Request, next: Next| {
                let known = Arc::clone(&known);
                async move {
                    match query::pairs(request.uri())?.into_iter().find(|(name, _)| !known.contains(name)) {
                        Some((name, _)) => Err(Problem::invalid(name, "is not a parameter of this route")),
                        None => Ok(next.run(request).await),
                    }
                }
            };
            router.route(path, handler.route_layer(from_fn(check)))
        })
    }
}

fn query_names(inputs: fn(&mut GenContext, &mut Operation)) -> Vec<String> {
    let mut operation = Operation::default();
    in_context(|context| inputs(context, &mut operation));
    let names = operation.parameters.into_iter().filter_map(|parameter| match parameter.into_item()? {
        Parameter::Query { parameter_data, .. } => Some(parameter_data.name),
        _ => None,
    });
    names.collect()
}
