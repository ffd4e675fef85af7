//! The one device in a sandbox's namespace, with its addresses and routes.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use embercell_protocol::network::{GATEWAY, GUEST, GUEST_DEVICE, PREFIX};
use nix::net::if_::if_nametoindex;
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::packet_route::neighbour::NeighbourState;
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};

/// A snapshot records this name and both hardware addresses, so all are the same in every namespace.
pub const TAP: &str = "tap0";
pub const GUEST_MAC: [u8; 6] = [0x06, 0, 198, 18, 0, 2];
const GATEWAY_MAC: [u8; 6] = [0x06, 0, 198, 18, 0, 1];
const VETH: &str = "veth0";

const LOOPBACK_INDEX: u32 = 1;
/// Above the tunnel devices that some modules put in each new namespace.
const GUEST_INDEX: u32 = 100;

pub enum Peer<'a> {
    Vmm { owner: u32 },
    Namespace(&'a File, Handle),
}

/// Opens rtnetlink in the namespace that the calling thread is in now.
pub fn connect() -> io::Result<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    Ok(handle)
}

pub async fn add(far_end: Peer<'_>) -> io::Result<()> {
    let netlink = connect()?;
    let name = match &far_end {
        Peer::Vmm { owner } => add_tap(*owner).map(|()| TAP)?,
        Peer::Namespace(namespace, _) => {
            add_veth(&netlink, namespace).await.map(|()| VETH).map_err(io::Error::other)?
        }
    };
    raise_near_end(&netlink, if_nametoindex(name)?).await.map_err(io::Error::other)?;
    match far_end {
        Peer::Vmm { .. } => Ok(()),
        Peer::Namespace(_, netlink) => configure_peer(&netlink).await.map_err(io::Error::other),
    }
}

/// rtnetlink can configure a tap, but not make one.
#[allow(unsafe_code)]
pub fn add_tap(owner: u32) -> io::Result<()> {
    nix::ioctl_write_ptr_bad!(attach, libc::TUNSETIFF, libc::ifreq);
    nix::ioctl_write_int_bad!(set_owner, libc::TUNSETOWNER);
    nix::ioctl_write_int_bad!(set_persistent, libc::TUNSETPERSIST);

    let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name.iter_mut().zip(TAP.bytes()).for_each(|(place, byte)| *place = byte.cast_signed());
    let ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
    let mut request = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags } };
    // SAFETY: TUNSETIFF reads and writes only the request, which is mutable. The other two take a number.
    unsafe {
        attach(tun.as_raw_fd(), &raw mut request)?;
        set_owner(tun.as_raw_fd(), owner.cast_signed())?;
        set_persistent(tun.as_raw_fd(), 1)?;
    }
    Ok(())
}

async fn add_veth(netlink: &Handle, namespace: &File) -> Result<(), rtnetlink::Error> {
    let peer = LinkUnspec::new_with_name(GUEST_DEVICE).index(GUEST_INDEX).address(GUEST_MAC.into());
    let peer = InfoData::Veth(InfoVeth::Peer(peer.setns_by_fd(namespace.as_raw_fd()).build()));
    let pair = LinkVeth::new(VETH, GUEST_DEVICE).index(GUEST_INDEX + 1).set_info_data(peer);
    netlink.link().add(pair.build()).execute().await
}

async fn raise_near_end(netlink: &Handle, index: u32) -> Result<(), rtnetlink::Error> {
    netlink
        .link()
        .set(LinkUnspec::new_with_index(index).address(GATEWAY_MAC.into()).up().build())
        .execute()
        .await?;
    netlink.address().add(index, GATEWAY.into(), PREFIX).execute().await?;
    // The entry is static, because learnt ones share one limit across all of the host's namespaces.
    let guest = netlink.neighbours().add(index, GUEST.into()).link_layer_address(&GUEST_MAC);
    guest.state(NeighbourState::Permanent).execute().await?;
    // Every other address is this namespace's own. So nothing is ever forwarded, or translated.
    let everything =
        RouteMessageBuilder::<std::net::Ipv4Addr>::new().kind(RouteType::Local).scope(RouteScope::Host);
    netlink.route().add(everything.output_interface(index).build()).execute().await
}

/// runsc copies all this into its own network stack.
async fn configure_peer(netlink: &Handle) -> Result<(), rtnetlink::Error> {
    for index in [LOOPBACK_INDEX, GUEST_INDEX] {
        netlink.link().set(LinkUnspec::new_with_index(index).up().build()).execute().await?;
    }
    netlink.address().add(GUEST_INDEX, GUEST.into(), PREFIX).execute().await?;
    netlink
        .route()
        .add(RouteMessageBuilder::<std::net::Ipv4Addr>::new().gateway(GATEWAY).build())
        .execute()
        .await
}
