//! Finds the node that must answer a request, where that is not this one.

use std::io;
use std::time::Duration;

use embercell_policy::resources::Resources;
use embercell_policy::{Caller, Shape};
use embercell_sys::random::random_bytes;
use embercell_sys::threads::lock;
use embercell_types::node::{Node, NodeState, Peer};
use embercell_types::request::Tier;
use hyper::body::Incoming;
use hyper::{Request, Response};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use uuid::Uuid;

use super::LOOK_EVERY;
use crate::peers::PeerBody;
use crate::task::{Error, Service, TaskView};

const WAIT_FOR_A_NODE: Duration = Duration::from_secs(3600);

impl Service {
    pub fn is_in_fleet(&self) -> bool {
        self.fleet.is_some()
    }

    pub fn take_listener_for_nodes(&self) -> Option<TcpListener> {
        lock(&self.fleet.as_ref()?.listener).take()
    }

    /// It fails unless the other side is a node that is up.
    pub async fn greet_node(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        self.fleet
            .as_ref()
            .ok_or(io::ErrorKind::Unsupported)?
            .links
            .identity
            .accept(stream, &self.store)
            .await
    }

    /// Also returns what resolves once `node` is gone.
    pub async fn relay(
        &self,
        node: &Peer,
        request: Request<PeerBody>,
    ) -> Result<(Response<Incoming>, impl Future<Output = ()> + use<>), Error> {
        let links = &self.fleet.as_ref().ok_or(Error::NodeUnavailable)?.links;
        Ok((links.send(node, request).await?, links.until_gone(node)))
    }

    /// Passes unless the sandbox, snapshot or import is another node's. What has ended on a node that is down
    /// passes too, since all that is left of it is its row.
    pub async fn require_here(&self, id: Uuid) -> Result<(), Error> {
        if self.fleet.is_none() || self.lasting.keeps(id) {
            return Ok(());
        }
        match self.store.nodes().node_of(id).await? {
            Some((Some(node), _)) => Err(Error::Elsewhere(node.into())),
            Some((None, false)) => Err(Error::NodeUnavailable),
            _ => Ok(()),
        }
    }

    /// Waits for as long as the task is in the queue, and passes if it is then this node's or done.
    pub(in crate::task) async fn until_task_is_here(&self, view: &mut TaskView) -> Result<(), Error> {
        let (Some(fleet), id) = (&self.fleet, view.inspect(|task| task.id)) else { return Ok(()) };
        let placed = async {
            while !lock(&self.live).contains_key(&id) && !view.inspect(|task| task.done) {
                match self.store.nodes().task_with_node(id).await?.ok_or(Error::NotFound("task"))? {
                    (_, Some(node)) if node.id != fleet.id.to_string() => {
                        return Err(Error::Elsewhere(node.into()));
                    }
                    _ => timeout(LOOK_EVERY, view.changed()).await.unwrap_or(Ok(()))?,
                }
            }
            Ok(())
        };
        timeout(WAIT_FOR_A_NODE, placed).await.unwrap_or(Err(Error::NodeUnavailable))
    }

    /// The other nodes that take work and have proved `tier`. None for a request that was sent on already.
    async fn candidates(
        &self,
        caller: &Caller,
        tier: Tier,
        shape: Option<&Shape>,
    ) -> Result<Vec<(Node, Peer)>, Error> {
        let Some(fleet) = self.fleet.as_ref().filter(|_| !caller.was_sent_on) else { return Ok(Vec::new()) };
        let is_fit = |node: &Node| {
            node.id != fleet.id
                && node.state == NodeState::Up
                && node.report.runtime_for(tier, shape.map(Shape::runtime)).is_some()
                && shape.is_none_or(|shape| {
                    Resources::from(node.report.capacity).holds(Resources::for_one(shape.size()))
                })
        };
        let nodes =
            self.store.nodes().list(None, None, u32::MAX).await?.into_iter().filter(|(node, _)| is_fit(node));
        let mut nodes = Vec::from_iter(nodes.filter_map(|(node, peer)| Some((node, peer?))));
        // Reports are a second old, so a burst must not all go to the one that looked best.
        let start = usize::from_le_bytes(random_bytes()?).checked_rem(nodes.len()).unwrap_or(0);
        nodes.rotate_left(start);
        Ok(nodes)
    }

    /// For a request that this node would refuse with `refusal`, and another might not.
    pub(in crate::task) async fn elsewhere_or(
        &self,
        caller: &Caller,
        tier: Tier,
        shape: Option<&Shape>,
        refusal: Error,
    ) -> Error {
        match self.candidates(caller, tier, shape).await.map(|mut nodes| nodes.pop()) {
            Ok(Some((_, node))) => Error::Elsewhere(node.into()),
            Ok(None) => refusal,
            Err(error) => error,
        }
    }

    pub(in crate::task) fn is_drained(&self) -> bool {
        self.fleet.as_ref().is_some_and(|fleet| fleet.membership.is_drained())
    }

    /// For what stays on the node where it begins. Passes if no other node is better for it.
    pub(in crate::task) async fn require_best_place(
        &self,
        caller: &Caller,
        shape: &Shape,
    ) -> Result<(), Error> {
        let Some(fleet) = &self.fleet else { return Ok(()) };
        let is_drained =
            self.store.nodes().list(Some(fleet.id), None, 1).await?.iter().any(|(own, _)| own.drained);
        let is_fit = !is_drained && fleet.membership.report().runtime_for(shape.tier(), None).is_some();
        let has_capacity = is_fit && self.has_capacity_for(shape.size());
        let own_rank = is_fit.then_some((has_capacity, has_capacity && self.pools.is_warm(shape)));
        if own_rank == Some((true, true)) {
            return Ok(());
        }
        let (others, warm) = (
            self.candidates(caller, shape.tier(), Some(shape)).await?,
            self.store.nodes().warm_for(&shape.key()).await?,
        );
        let rank = |node: &Node| {
            (
                Resources::from(node.report.free).holds(Resources::for_one(shape.size())),
                warm.contains(&node.id),
            )
        };
        match others.into_iter().max_by_key(|(node, _)| rank(node)) {
            Some((node, peer)) if Some(rank(&node)) > own_rank => Err(Error::Elsewhere(peer.into())),
            _ if is_drained => Err(Error::NoNode),
            _ => Ok(()),
        }
    }
}
