//! The list of tools, and the way from a call to each.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use embercell_types::request::Object;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, JsonObject,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::workspace::Workspace;
use super::{commands, files};
use crate::cli::failure;

const INSTRUCTIONS: &str = "These tools work in one isolated Linux sandbox. Its files and background processes \
    last from call to call, until the conversation ends. It reaches only the hosts that the user has allowed, \
    and no call can change that.";

pub struct Tools(pub Arc<Workspace>);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Nothing {}

fn tool<Input: JsonSchema>(name: &'static str, only_reads: bool, description: &'static str) -> Tool {
    // Some clients follow no reference, and some want `properties` even where it is empty.
    let settings = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    let mut schema =
        std::mem::take(settings.into_generator().into_root_schema_for::<Input>().ensure_object());
    schema.remove("title");
    schema.entry("properties").or_insert(JsonObject::new().into());
    Tool::new(name, description, schema).with_annotations(ToolAnnotations::new().read_only(only_reads))
}

fn all() -> Vec<Tool> {
    vec![
        tool::<commands::Code>(
            "run_code",
            false,
            "Run a program in the sandbox, and return its output. Files last between calls; variables do not.",
        ),
        tool::<commands::Shell>(
            "run_command",
            false,
            "Run a shell command in the sandbox, and return its output.",
        ),
        tool::<commands::Check>(
            "check_command",
            true,
            "Show the state and the output of a background command.",
        ),
        tool::<commands::Stop>("stop_command", false, "Kill a background command, and all that it started."),
        tool::<files::Reading>("read_file", true, "Read a text file or an image in the sandbox."),
        tool::<files::Writing>(
            "write_file",
            false,
            "Write a file in the sandbox, and make the folders above it.",
        ),
        tool::<files::Listing>("list_files", true, "List a folder in the sandbox."),
        tool::<Nothing>(
            "reset_sandbox",
            false,
            "Destroy the sandbox with all in it. The next call gets a new one.",
        ),
    ]
}

fn parse<Input: DeserializeOwned>(arguments: Option<JsonObject>) -> Result<Input> {
    let parsed = serde_path_to_error::deserialize(Value::Object(arguments.unwrap_or_default()));
    parsed.map(|Object(input)| input).map_err(|error| anyhow!("invalid arguments: {error}"))
}

impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("embercell", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(all()))
    }

    /// A failure is a result, so that the model reads it and can do better.
    async fn call_tool(
        &self,
        CallToolRequestParams { name, arguments, .. }: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let workspace = &*self.0;
        let cancel = &context.ct;
        let call = async {
            Ok(Some(match &*name {
                "run_code" => {
                    commands::run(workspace, parse::<commands::Code>(arguments)?.into(), cancel).await?
                }
                "run_command" => {
                    commands::run(workspace, parse::<commands::Shell>(arguments)?.into(), cancel).await?
                }
                "check_command" => commands::check(workspace, parse(arguments)?).await?,
                "stop_command" => commands::stop(workspace, parse(arguments)?).await?,
                "read_file" => files::read(workspace, parse(arguments)?).await?,
                "write_file" => files::write(workspace, parse(arguments)?).await?,
                "list_files" => files::list(workspace, parse(arguments)?).await?,
                "reset_sandbox" => {
                    parse::<Nothing>(arguments)?;
                    workspace.reset().await?;
                    CallToolResult::success(vec![ContentBlock::text("The next call gets a new sandbox.")])
                }
                _ => return Ok(None),
            }))
        };
        match call.await {
            Ok(Some(result)) => Ok(result.into()),
            Ok(None) => Err(ErrorData::invalid_params("there is no such tool", None)),
            Err(error) => {
                Ok(CallToolResult::error(vec![ContentBlock::text(failure::describe(&error))]).into())
            }
        }
    }
}
