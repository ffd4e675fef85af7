//! What `embercell bench` compares tasks with: the same command, and as little around it as can be.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use embercell_images::Image;
use embercell_protocol::frame::{self, Frame};
use embercell_protocol::message::{Answer, Call, Exit, Launch, Program, Reply, Request, Status};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::policy::Plan;
use crate::runtime::{BareJail, BareVm, Sites, runc};
use crate::sandbox::{Provider, dial, process_profile};

pub struct Baseline {
    pub(crate) provider: Arc<Provider>,
    pub(crate) sites: Arc<Sites>,
    pub(crate) image: Image,
    pub(crate) plan: Plan,
}

/// A clone, and an open connection to its agent.
pub struct Restored {
    pub vm: BareVm,
    connection: UnixStream,
    launch: Launch,
}

impl Baseline {
    pub async fn jail(&self) -> io::Result<BareJail> {
        self.provider.runtimes.bare_jail(self.plan.profile.shape(), self.image.clone()).await
    }

    pub async fn restore(&self, jail: BareJail) -> io::Result<Restored> {
        let (vm, job) = (jail.restore().await?, &self.plan.job);
        let connection = vm.within_deadline(dial::race(|| vm.dial())).await?;
        let program = Program::Command { argv: job.argv.clone(), env: job.env.clone().into_iter().collect() };
        let launch =
            Launch { program, profile: process_profile(&self.plan.profile), workdir: job.workdir.clone() };
        Ok(Restored { vm, connection, launch })
    }

    /// How long `runc run` takes. Absent if runc is not installed.
    pub async fn time_container(&self) -> io::Result<Option<Duration>> {
        runc::time_run(&self.sites, &self.image.tree(), &self.plan.job.argv).await
    }
}

impl Restored {
    /// In one round trip.
    pub async fn run_command(&mut self) -> io::Result<()> {
        let mut calls = Vec::new();
        let requests =
            [Request::Start { process: 0, launch: self.launch.clone() }, Request::Wait { process: 0 }];
        for (id, request) in (1..).zip(requests) {
            frame::encode(&Frame::Message(Call { id, request }), &mut calls).map_err(io::Error::other)?;
        }
        let (connection, mut buffer) = (&mut self.connection, BytesMut::new());
        let converse = async {
            connection.write_all(&calls).await?;
            while connection.read_buf(&mut buffer).await? > 0 {
                while let Some(frame) = frame::decode(&mut buffer).map_err(io::Error::other)? {
                    match frame {
                        Frame::Message(Answer {
                            reply: Reply::Exited(Exit { status: Status::Code(0), .. }),
                            ..
                        }) => {
                            return Ok(());
                        }
                        Frame::Message(Answer { reply: Reply::Done, .. }) | Frame::Stream(..) => {}
                        other => return Err(io::Error::other(format!("the bare command failed: {other:?}"))),
                    }
                }
            }
            Err(io::ErrorKind::UnexpectedEof.into())
        };
        self.vm.within_deadline(converse).await
    }
}
