//! Points the machine at its gateway.
#![allow(unsafe_code)]

use std::fs;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use embercell_protocol::network::{GATEWAY, GUEST, GUEST_DEVICE, PREFIX};
use libc::__c_anonymous_ifr_ifru as Setting;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

use crate::etc;

nix::ioctl_write_ptr_bad!(set_flags, libc::SIOCSIFFLAGS, libc::ifreq);
nix::ioctl_write_ptr_bad!(set_address, libc::SIOCSIFADDR, libc::ifreq);
nix::ioctl_write_ptr_bad!(set_netmask, libc::SIOCSIFNETMASK, libc::ifreq);
nix::ioctl_write_ptr_bad!(add_route, libc::SIOCADDRT, libc::rtentry);

pub fn name_the_resolver() -> Result<()> {
    etc::replace("/etc/resolv.conf", format!("nameserver {GATEWAY}\n"))
        .context("cannot write /etc/resolv.conf")
}

pub fn raise_devices() -> Result<()> {
    // With no IPv6 route, a connection fails at once, and an idle guest sends nothing.
    fs::write(format!("/proc/sys/net/ipv6/conf/{GUEST_DEVICE}/disable_ipv6"), "1")?;
    let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    let socket = socket.as_raw_fd();
    let up = Setting { ifru_flags: libc::IFF_UP as libc::c_short };
    let netmask = Ipv4Addr::from_bits(u32::MAX << (32 - PREFIX));
    // SAFETY: all zeros is a valid route, with a null for its device's name.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    [route.rt_dst, route.rt_genmask, route.rt_gateway] =
        [Ipv4Addr::UNSPECIFIED, Ipv4Addr::UNSPECIFIED, GATEWAY].map(address);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: each request outlives its call, and has the member of the union that the call reads.
    unsafe {
        set_flags(socket, &request("lo", up))?;
        set_address(socket, &request(GUEST_DEVICE, Setting { ifru_addr: address(GUEST) }))?;
        set_netmask(socket, &request(GUEST_DEVICE, Setting { ifru_netmask: address(netmask) }))?;
        set_flags(socket, &request(GUEST_DEVICE, up))?;
        add_route(socket, &route)?;
    }
    Ok(())
}

fn request(device: &str, ifr_ifru: Setting) -> libc::ifreq {
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name.iter_mut().zip(device.bytes()).for_each(|(place, byte)| *place = byte.cast_signed());
    libc::ifreq { ifr_name, ifr_ifru }
}

/// A `sockaddr_in`: two bytes of port, then the address.
fn address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&address.octets().map(u8::cast_signed));
    libc::sockaddr { sa_family: libc::AF_INET as libc::sa_family_t, sa_data }
}
