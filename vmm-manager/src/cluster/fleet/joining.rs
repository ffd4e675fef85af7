//! What a node checks and announces before it does anything else.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embercell_policy::config::{Config, ObjectStoreUrl};
use embercell_store::Store;
use embercell_store::bucket::Bucket;
use embercell_sys::error::{IoContext, unless_missing};
use embercell_types::node::Peer;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::membership::Membership;
use crate::cluster::peers::{Identity, Links, RemoteNode};
use crate::error::StartError;
use crate::receipt::PublicKey;
use crate::tenants::Secrets;

const USUAL_PORT: u16 = 7071;
/// The object that says which fleet a bucket belongs to.
pub(super) const MARK: &str = "fleet";
const CHECKING: Duration = Duration::from_secs(15);

/// This host as a member of a fleet.
pub struct FleetNode {
    pub(super) id: Uuid,
    pub(super) links: Arc<Links>,
    pub(super) membership: Arc<Membership>,
    /// For other nodes, until the HTTP server takes it.
    pub(super) listener: Mutex<Option<TcpListener>>,
}

impl FleetNode {
    /// `lease_lost` is cancelled if the lease runs out.
    pub async fn join(
        config: &Config,
        url: &ObjectStoreUrl,
        store: &Store,
        receipt_key: &PublicKey,
        lease_lost: &CancellationToken,
    ) -> Result<Self, StartError> {
        check_bucket(url, store).await?;
        Secrets::new(store, config).check_key().await.map_err(StartError::SecretsKey)?;
        let address = match config.fleet.address {
            Some(address) => address,
            None => SocketAddr::new(address_towards_database(config).await?, USUAL_PORT),
        };
        let listener =
            TcpListener::bind(address).await.doing(format_args!("listen on {address} (fleet.address)"))?;
        let host_name = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
        let identity = Identity::generate()?;
        let own = Peer {
            id: store.node().to_owned(),
            term: 0,
            name: config.fleet.node_name.clone().unwrap_or_else(host_name),
            address: listener.local_addr()?,
            certificate: identity.certificate.to_vec(),
        };
        store.nodes().add_receipt_key(&receipt_key.id(), &receipt_key.pem()).await?;
        let membership = Membership::begin(store, &own, config.fleet.lease(), lease_lost.clone()).await?;
        tracing::info!(node_id = own.id, name = own.name, address = %own.address, "joined the fleet");
        Ok(Self {
            id: own.id.parse().map_err(io::Error::other)?,
            links: Arc::new(Links::new(identity)),
            membership,
            listener: Mutex::new(Some(listener)),
        })
    }

    pub(super) fn remote(&self, peer: Peer) -> RemoteNode {
        RemoteNode::new(peer, Arc::clone(&self.links))
    }
}

/// Connecting a UDP socket sends nothing, and makes the kernel choose a source.
async fn address_towards_database(config: &Config) -> io::Result<IpAddr> {
    let host = config.database_url.as_ref().and_then(|url| url.host()).unwrap_or_default();
    let database =
        tokio::net::lookup_host((host.as_str(), USUAL_PORT)).await.ok().and_then(|mut found| found.next());
    let source = database.and_then(|database| {
        let socket = UdpSocket::bind(if database.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect(database).and_then(|()| socket.local_addr()).ok()
    });
    let why = "set fleet.address: the way to the database does not show where other nodes can reach this one";
    source.map(|source| source.ip()).filter(|source| !source.is_loopback()).ok_or(io::Error::other(why))
}

/// Checks that it can be read and written, and goes with this database. A node with another bucket would lose files,
/// and a fleet with another's bucket would sweep them away.
pub async fn check_bucket(url: &ObjectStoreUrl, store: &Store) -> Result<(), StartError> {
    let bucket = Bucket::open(url, CHECKING / 5)?;
    let id = store.settings().get_or_insert("id", &Uuid::now_v7().to_string()).await?;
    let has_bucket = store.settings().get("has_bucket").await?.is_some();
    let checking = async {
        match unless_missing(bucket.range(MARK, 0..id.len() as u64).await)? {
            Some(mark) if mark != id => Err(io::Error::other("it belongs to a fleet with another database")),
            None if has_bucket => {
                Err(io::Error::other("it is not the one that this fleet's other nodes use"))
            }
            _ => bucket.put(MARK, id.as_bytes(), async { Ok(()) }).await,
        }
    };
    let checked = tokio::time::timeout(CHECKING, checking).await;
    checked.unwrap_or(Err(io::Error::other("it does not answer"))).map_err(StartError::Bucket)?;
    Ok(store.settings().get_or_insert("has_bucket", "").await.map(drop)?)
}
