//! The routes of long-lived sandboxes and their snapshots.

use embercell_types::record::Page;
use embercell_types::request::EgressRequest;
use embercell_types::sandbox::{
    CommandRecord, CommandRequest, ExtendRequest, FileEntry, FolderRequest, ForkRequest, MoveRequest,
    PauseRequest, PortGrant, PortRequest, ResumeRequest, SandboxRecord, SandboxRequest, SandboxUsage,
    SignalRequest, SnapshotRecord, SnapshotRequest, TerminalSize,
};
use embercell_types::visibility::VisibilityRequest;

use super::{commands, files, grants, lifecycle, snapshots, terminal};
use crate::operation::Content::{Bytes, Events, Nothing};
use crate::operation::Parameter::{
    self, Flag, IdempotencyKey, Labels, Number, Path, SandboxStates, Text, Wait,
};
use crate::operation::Verb::{Delete, Get, Patch, Post, Put};
use crate::operation::{Operation, json, optional_json};
use crate::tasks::Fed;

const PLACE: &[Parameter] = &[Path, Text("user")];
const READING: &[Parameter] = &[Number("offset"), Flag("follow")];

pub fn operations() -> Vec<Operation> {
    [of_lifecycle(), of_saving(), of_commands(), of_files(), of_ports()].into_iter().flatten().collect()
}

fn of_lifecycle() -> Vec<Operation> {
    let sandbox = json::<SandboxRecord>();
    vec![
        Operation::new("create_sandbox", Post, "/v1/sandboxes", lifecycle::create)
            .does("Start a sandbox that runs many commands")
            .takes(&[IdempotencyKey, Wait])
            .reads(optional_json::<SandboxRequest>())
            .answers(201, sandbox)
            .answers(202, sandbox),
        Operation::new("list_sandboxes", Get, "/v1/sandboxes", lifecycle::list)
            .does("List sandboxes, newest first")
            .takes(&[Labels, SandboxStates, Text("tenant"), Text("owner")])
            .lists(json::<Page<SandboxRecord>>()),
        Operation::new("get_sandbox", Get, "/v1/sandboxes/{id}", lifecycle::show)
            .does("Show a sandbox, as soon as it is no longer queued or the wait is over")
            .takes(&[Wait])
            .answers(200, sandbox),
        Operation::new("delete_sandbox", Delete, "/v1/sandboxes/{id}", lifecycle::remove)
            .does("Stop a sandbox, and forget it")
            .answers(204, Nothing),
        Operation::new("stop_sandbox", Post, "/v1/sandboxes/{id}/stop", lifecycle::stop)
            .does("Stop a sandbox, and keep its record and its commands' output")
            .answers(200, sandbox),
        Operation::new("extend_sandbox", Post, "/v1/sandboxes/{id}/extend", lifecycle::extend)
            .does("Set how long a sandbox lasts from now")
            .reads(optional_json::<ExtendRequest>())
            .answers(200, sandbox),
        Operation::new("set_sandbox_visibility", Patch, "/v1/sandboxes/{id}", lifecycle::set_visibility)
            .does("Share a sandbox with its tenant, or make it private")
            .reads(json::<VisibilityRequest>())
            .answers(200, sandbox),
        Operation::new("set_sandbox_egress", Put, "/v1/sandboxes/{id}/egress", lifecycle::set_egress)
            .does("Replace what a sandbox may reach")
            .reads(json::<EgressRequest>())
            .answers(200, sandbox),
        Operation::new("get_sandbox_usage", Get, "/v1/sandboxes/{id}/usage", lifecycle::usage)
            .does("Measure what a running sandbox uses")
            .answers(200, json::<SandboxUsage>()),
    ]
}

fn of_saving() -> Vec<Operation> {
    let (sandbox, snapshot, children) =
        (json::<SandboxRecord>(), json::<SnapshotRecord>(), json::<Page<SandboxRecord>>());
    vec![
        Operation::new("pause_sandbox", Post, "/v1/sandboxes/{id}/pause", lifecycle::pause)
            .does("Save a sandbox to disk, and free its CPUs and its memory")
            .reads(optional_json::<PauseRequest>())
            .answers(200, sandbox),
        Operation::new("resume_sandbox", Post, "/v1/sandboxes/{id}/resume", lifecycle::resume)
            .does("Let a paused sandbox run on")
            .reads(optional_json::<ResumeRequest>())
            .waits_for(sandbox),
        Operation::new("fork_sandbox", Post, "/v1/sandboxes/{id}/fork", lifecycle::fork)
            .does("Start copies of a sandbox, with its memory and its processes")
            .takes(&[Wait])
            .reads(optional_json::<ForkRequest>())
            .answers(201, children)
            .answers(202, children),
        Operation::new("create_snapshot", Post, "/v1/sandboxes/{id}/snapshots", snapshots::create)
            .does("Save a sandbox for its tenant to start others from")
            .reads(optional_json::<SnapshotRequest>())
            .answers(201, snapshot),
        Operation::new("list_snapshots", Get, "/v1/snapshots", snapshots::list)
            .does("List snapshots, newest first")
            .lists(json::<Page<SnapshotRecord>>()),
        Operation::new("get_snapshot", Get, "/v1/snapshots/{name}", snapshots::show)
            .does("Show a snapshot, by its id or its name")
            .takes(&[Text("owner")])
            .answers(200, snapshot),
        Operation::new("set_snapshot_visibility", Patch, "/v1/snapshots/{name}", snapshots::set_visibility)
            .does("Share a snapshot with its tenant, or make it private")
            .takes(&[Text("owner")])
            .reads(json::<VisibilityRequest>())
            .answers(200, snapshot),
        Operation::new("delete_snapshot", Delete, "/v1/snapshots/{name}", snapshots::remove)
            .does("Delete a snapshot")
            .takes(&[Text("owner")])
            .answers(204, Nothing),
    ]
}

fn of_commands() -> Vec<Operation> {
    let command = json::<CommandRecord>();
    vec![
        Operation::new("run_command", Post, "/v1/sandboxes/{id}/commands", commands::run)
            .does("Run a command in a sandbox")
            .takes(&[IdempotencyKey])
            .reads(json::<CommandRequest>())
            .waits_for(command),
        Operation::new("list_commands", Get, "/v1/sandboxes/{id}/commands", commands::list)
            .does("List a sandbox's commands, newest first")
            .answers(200, json::<Page<CommandRecord>>()),
        Operation::new("get_command", Get, "/v1/sandboxes/{id}/commands/{command}", commands::show)
            .does("Show a command, as soon as it is done or the wait is over")
            .takes(&[Wait])
            .answers(200, command),
        Operation::new(
            "write_command_stdin",
            Post,
            "/v1/sandboxes/{id}/commands/{command}/stdin",
            commands::write_stdin,
        )
        .does("Append to the input of a command with stdin_open")
        .takes(&[Number("offset"), Flag("close")])
        .reads(Bytes)
        .answers(200, json::<Fed>()),
        Operation::new(
            "read_command_stdout",
            Get,
            "/v1/sandboxes/{id}/commands/{command}/stdout",
            commands::stdout,
        )
        .does("Read a command's standard output")
        .takes(READING)
        .answers(200, Bytes),
        Operation::new(
            "read_command_stderr",
            Get,
            "/v1/sandboxes/{id}/commands/{command}/stderr",
            commands::stderr,
        )
        .does("Read a command's standard error")
        .takes(READING)
        .answers(200, Bytes),
        Operation::new(
            "signal_command",
            Post,
            "/v1/sandboxes/{id}/commands/{command}/signal",
            commands::signal,
        )
        .does("Send a signal to a command")
        .reads(json::<SignalRequest>())
        .answers(204, Nothing),
        Operation::new(
            "resize_terminal",
            Post,
            "/v1/sandboxes/{id}/commands/{command}/resize",
            commands::resize,
        )
        .does("Set the size of a command's terminal")
        .reads(json::<TerminalSize>())
        .answers(204, Nothing),
        Operation::new(
            "attach_terminal",
            Get,
            "/v1/sandboxes/{id}/commands/{command}/terminal",
            terminal::attach,
        )
        .does("Join a command's input and output to a WebSocket")
        .takes(&[Number("offset")])
        .answers(101, Nothing),
    ]
}

fn of_files() -> Vec<Operation> {
    let entry = json::<FileEntry>();
    vec![
        Operation::new("read_file", Get, "/v1/sandboxes/{id}/files", files::read)
            .does("Read a file")
            .takes(PLACE)
            .takes(&[Number("offset")])
            .answers(200, Bytes),
        Operation::new("write_file", Put, "/v1/sandboxes/{id}/files", files::write)
            .does("Write a file, and make the folders above it")
            .takes(PLACE)
            .takes(&[Text("mode")])
            .reads(Bytes)
            .answers(200, entry),
        Operation::new("remove_file", Delete, "/v1/sandboxes/{id}/files", files::remove)
            .does("Remove a file or a folder")
            .takes(PLACE)
            .takes(&[Flag("recursive")])
            .answers(204, Nothing),
        Operation::new("describe_file", Get, "/v1/sandboxes/{id}/files/info", files::describe)
            .does("Describe a file or a folder")
            .takes(PLACE)
            .answers(200, entry),
        Operation::new("list_files", Get, "/v1/sandboxes/{id}/files/list", files::list)
            .does("List a folder")
            .takes(PLACE)
            .takes(&[Number("depth")])
            .answers(200, json::<Page<FileEntry>>()),
        Operation::new("move_file", Post, "/v1/sandboxes/{id}/files/move", files::rename)
            .does("Move a file or a folder")
            .reads(json::<MoveRequest>())
            .answers(200, entry),
        Operation::new("make_folder", Post, "/v1/sandboxes/{id}/files/mkdir", files::make_folder)
            .does("Make a folder and those above it, if they are missing")
            .reads(json::<FolderRequest>())
            .answers(200, entry),
        Operation::new("watch_files", Get, "/v1/sandboxes/{id}/files/watch", files::watch)
            .does("Follow the changes in a folder")
            .takes(PLACE)
            .takes(&[Flag("recursive")])
            .answers(200, Events),
        Operation::new("pack_folder", Get, "/v1/sandboxes/{id}/files/archive", files::pack)
            .does("Read a folder as a tar archive")
            .takes(PLACE)
            .answers(200, Bytes),
        Operation::new("unpack_folder", Put, "/v1/sandboxes/{id}/files/archive", files::unpack)
            .does("Unpack a tar archive in a folder")
            .takes(PLACE)
            .reads(Bytes)
            .answers(200, entry),
    ]
}

fn of_ports() -> Vec<Operation> {
    vec![
        Operation::new("open_port", Post, "/v1/sandboxes/{id}/ports", grants::open)
            .does("Make a token that reaches one port")
            .reads(json::<PortRequest>())
            .answers(201, json::<grants::NewPortGrant>()),
        Operation::new("list_ports", Get, "/v1/sandboxes/{id}/ports", grants::list)
            .does("List what a sandbox's tokens reach")
            .answers(200, json::<Page<PortGrant>>()),
        Operation::new("close_port", Delete, "/v1/sandboxes/{id}/ports/{grant}", grants::close)
            .does("Withdraw a token, and cut its connections")
            .answers(204, Nothing),
    ]
}
