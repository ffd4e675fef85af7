//! The network between a sandbox and its gateway. All sandboxes have the same addresses, because no two are ever
//! connected.

use std::net::Ipv4Addr;

/// The guest's router, and its name server.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const GUEST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
pub const PREFIX: u8 = 30;
pub const GUEST_DEVICE: &str = "eth0";
pub const DNS_PORT: u16 = 53;

/// What `Trust` writes: the authority alone, and the image's own roots with it.
pub const AUTHORITY_FILE: &str = "/etc/ssl/embercell/ca.pem";
pub const BUNDLE_FILE: &str = "/etc/ssl/embercell/bundle.pem";
