//! Takes over the tasks that an earlier daemon left unfinished.

use std::collections::BTreeSet;
use std::sync::Arc;

use embercell_policy::{ImageFacts, Purpose};
use embercell_runtime::guest::{AgentClient, Fault, Guest};
use embercell_runtime::machines::Orphan;
use embercell_store::Unfinished;
use embercell_sys::files::remove_folder;
use embercell_sys::threads::{blocking_if_there, lock};
use embercell_types::record::{Channel, State};
use embercell_types::sandbox::SandboxState;
use uuid::Uuid;

use super::attempt::{Attempt, Pipes};
use super::custody::Custody;
use super::ending::Ending;
use super::folders::remove_orphans;
use super::lifecycle::{Beginning, Claimed};
use super::live::Live;
use super::outcome::Outcome;
use super::permits::EgressGrant;
use super::revocation::Standing;
use super::{Error, Service, output};
use crate::egress::{EgressSession, Journal};

impl Service {
    pub(super) async fn take_over_unfinished(self: &Arc<Self>) -> Result<(), Error> {
        let mut unfinished = self.store.tasks().unfinished().await?;
        let sandboxes = self.store.sandboxes().unfinished().await?;
        let ids =
            unfinished.iter().map(|row| row.task.id).chain(sandboxes.iter().map(|(record, _)| record.id));
        let ids: BTreeSet<String> = ids.map(|id| id.to_string()).collect();
        remove_orphans(&self.folders.inputs, |id| ids.contains(id))?;
        let ids: BTreeSet<String> =
            self.store.uploads().ids(None).await?.iter().map(Uuid::to_string).collect();
        remove_orphans(&self.folders.uploads, |id| ids.contains(id))?;
        let tenants = unfinished.iter().map(|row| &row.task.tenant);
        for tenant in
            tenants.chain(sandboxes.iter().map(|(record, _)| &record.tenant)).collect::<BTreeSet<_>>()
        {
            self.load_quotas(tenant).await?;
        }
        let ids = BTreeSet::from_iter(self.store.sandboxes().ids_with_snapshots().await?);
        self.lasting.dirs.remove_orphans(|id| ids.contains(id))?;
        if let Some(fleet) = &self.fleet {
            self.clear_out_written_off(ids, &sandboxes).await?;
            fleet.membership.finish_start().await?;
        }
        // Those that run have their room before any other is called.
        let (running, others) =
            sandboxes.into_iter().partition(|(record, _)| record.state == SandboxState::Running);
        self.take_over_sandboxes(running);
        unfinished.sort_by_key(|row| row.task.state != State::Running);
        for mut row in unfinished {
            self.fit_to_this_node(&mut row);
            let Unfinished { mut task, plan, cancel_requested, is_orphaned, .. } = row;
            let (reservation, beginning) = if is_orphaned {
                (self.ticket_for(&task.tenant, &plan), Beginning::Forsaken)
            } else if let Some(outcome) = Outcome::find(&self.folders, &task) {
                (self.ticket_for(&task.tenant, &plan), Beginning::Concluded(outcome.into()))
            } else if task.state == State::Running {
                // At once, so that a reader who comes back finds its offset.
                for channel in [Channel::Stdout, Channel::Stderr] {
                    *task.output_mut(channel) = output::stored(&self.folders.attempt_of(&task), channel)?;
                }
                task.egress.ledger.incomplete = true;
                let custody = lock(&self.custodies).remove(&task.id);
                let found = custody.map(|custody| {
                    Box::new((Orphan::claim(&self.allocator, custody.machine.clone()), custody))
                });
                (
                    self.queue.seat(&task.tenant, task.resources),
                    found.map_or(Beginning::Lost, Beginning::Orphaned),
                )
            } else {
                (self.ticket_for(&task.tenant, &plan), Beginning::Queued(None))
            };
            let has_image = plan.pull.is_none() || task.state == State::Running;
            let image = self.provider.image_of(plan.profile.shape()).ok().filter(|_| has_image);
            let live = self.load(task, plan, image)?;
            // A build's import went with the daemon that had it.
            if cancel_requested || live.plan.purpose != Purpose::Command {
                live.cancel.cancel();
            }
            self.take_charge(live, reservation, beginning);
        }
        self.take_over_sandboxes(others);
        Ok(())
    }

    /// Carries on with an attempt from the start of its command, which may or may not have come.
    pub(super) async fn adopt(
        &self,
        live: &Live,
        (orphan, mut custody): (Orphan, Custody),
        claimed: &mut Option<Claimed>,
    ) -> Result<Ending, Fault> {
        let (task, journal) = (live.current(), Journal::recover(orphan.folder()));
        let (was_out_of_memory, reported) = (orphan.ran_out_of_memory(), journal.ledger());
        let host = |error: Error| Fault::Host(error.to_string());
        let rejoin = async {
            let image = self.provider.image_of(live.plan.profile.shape())?;
            if let Some(pull) = &live.plan.pull {
                let settled = live.plan.clone().with_image(&ImageFacts::of_pulled(pull, image.accounts()));
                let settled = settled.map_err(|refusal| host(refusal.into()))?;
                live.settled.get_or_init(|| settled);
            }
            let plan = live.settled_plan();
            let next_process = custody.take_over(orphan.folder())?;
            blocking_if_there(self.folders.artifacts_of(&task), remove_folder).await?;
            let machine =
                orphan.adopt(&self.config()).await.map_err(|error| Fault::Lost(error.to_string()))?;
            let client = AgentClient::default();
            client.skip_process_ids_below(next_process);
            let (control, outputs) =
                client.known_process(custody.run.process, [task.stdout.size_bytes, task.stderr.size_bytes]);
            let pipes = Pipes { stdin: control.resume_stdin(), control, outputs };
            let sandbox = Guest::adopt(machine, Some(image), &plan.profile, client).await?;
            Ok((plan, sandbox, pipes, self.standing_of(&task.tenant).await.map_err(host)?))
        };
        let (plan, sandbox, pipes, Standing { mut changes, .. }) = match rejoin.await {
            Ok(rejoined) => rejoined,
            Err(fault) => {
                live.task.send_modify(|task| task.egress.ledger.add(reported));
                return if was_out_of_memory { Ok(Ending::SandboxOutOfMemory) } else { Err(fault) };
            }
        };
        tracing::info!("adopted a running task");
        let grant = EgressGrant {
            service: self,
            tenant: &task.tenant,
            owner: &task.owner,
            access: &plan.access,
            tokens: custody.tokens,
        };
        let permit = grant.permit_to_rejoin(&mut changes).await;
        let session = EgressSession::begin(&self.gateway, sandbox.network(), permit, journal);
        let Claimed { sandbox, session, .. } =
            claimed.insert(Claimed { sandbox, session, throttle_guard: None });
        let attempt = Attempt { service: self, live, plan, sandbox, session, grant: &grant };
        grant.kept_current(session, changes, attempt.resume(pipes, custody.run)).await
    }
}
