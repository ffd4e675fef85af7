//! Which addresses are the internet's, and which are not. The packet rules and the gateway share these lists.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Class {
    /// A cloud's instance services, which hand out the host's credentials.
    Metadata,
    /// Loopback, link-local, multicast, reserved, and IPv6 that wraps IPv4.
    Special,
    /// The only class that the operator can make an exception for.
    Private,
    Public,
}

const fn v4(octets: [u8; 4], prefix: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), prefix))
}

const fn v6(segments: [u16; 8], prefix: u8) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::from_segments(segments), prefix))
}

pub const METADATA: &[IpNet] = &[
    v4([169, 254, 169, 254], 32),                        // Nearly every cloud
    v4([169, 254, 170, 0], 24),                          // AWS containers
    v4([169, 254, 0, 23], 32),                           // Tencent
    v4([169, 254, 42, 42], 32),                          // Scaleway
    v4([100, 100, 100, 200], 32),                        // Alibaba
    v4([100, 96, 0, 96], 32),                            // Volcengine
    v4([168, 63, 129, 16], 32),                          // Azure
    v4([192, 0, 0, 192], 32),                            // Oracle
    v6([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0], 32),           // AWS
    v6([0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254], 128),       // Google
    v6([0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe], 128), // Oracle
    v6([0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42], 128),        // Scaleway
    v6([0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1], 128),    // Linode
    v6([0xfe80, 0, 0, 0, 0, 0, 0xa9fe, 0xa9fe], 128),    // OpenStack
];

pub const PRIVATE: &[IpNet] = &[
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10),
    v4([172, 16, 0, 0], 12),
    v4([192, 168, 0, 0], 16),
    v6([0xfc00, 0, 0, 0, 0, 0, 0, 0], 7),
];

/// The documentation ranges are left out. No network routes them, and the tests use them to simulate the
/// internet.
pub const SPECIAL: &[IpNet] = &[
    v4([0, 0, 0, 0], 8),
    v4([127, 0, 0, 0], 8),
    v4([169, 254, 0, 0], 16),
    v4([192, 0, 0, 0], 24),
    v4([192, 88, 99, 0], 24),
    v4([198, 18, 0, 0], 15),
    v4([224, 0, 0, 0], 3),
    v6([0x2001, 0, 0, 0, 0, 0, 0, 0], 23), // Teredo is in here
    v6([0x2002, 0, 0, 0, 0, 0, 0, 0], 16), // 6to4
];

/// All other IPv6 is special, the mapped and compatible forms of IPv4 included.
const GLOBAL_V6: IpNet = v6([0x2000, 0, 0, 0, 0, 0, 0, 0], 3);
const NAT64: IpNet = v6([0x64, 0xff9b, 0, 0, 0, 0, 0, 0], 96);

pub fn classify(address: IpAddr) -> Class {
    if let Some(inner) = behind_nat64(address) {
        return match classify(inner) {
            Class::Private => Class::Special,
            class => class,
        };
    }
    match address {
        // An ISATAP router would unwrap the IPv4 address at its end.
        IpAddr::V6(v6) if matches!(v6.segments(), [.., 0 | 0x200, 0x5efe, _, _]) => Class::Special,
        _ => classify_range(address.into()),
    }
}

/// Returns `Public` unless the whole range lies in another class.
pub fn classify_range(range: IpNet) -> Class {
    let within = |ranges: &[IpNet]| ranges.iter().any(|outer| outer.contains(&range));
    let is_global = range.addr().is_ipv4() || within(&[GLOBAL_V6]);
    match () {
        () if within(METADATA) => Class::Metadata,
        () if within(PRIVATE) => Class::Private,
        () if within(SPECIAL) || !is_global => Class::Special,
        () => Class::Public,
    }
}

/// Returns the IPv4 address inside a NAT64 address. An IPv6-only host reaches IPv4 this way, so the rules
/// apply to the inner address.
pub fn behind_nat64(address: IpAddr) -> Option<IpAddr> {
    match address {
        IpAddr::V6(v6) if NAT64.contains(&address) => Some(Ipv4Addr::from_bits(v6.to_bits() as u32).into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_range_is_known_to_its_edges() {
        let metadata = "169.254.169.254 169.254.170.2 169.254.170.23 100.100.100.200 168.63.129.16 192.0.0.192 \
            fd00:ec2::254 fd00:ec2::23 fd20:ce::254 fd00:42::42 fd00:c1::a9fe:a9fe fd00:a9fe:a9fe::1 64:ff9b::a9fe:a9fe";
        let private = "10.0.0.0 10.255.255.255 172.16.0.0 172.31.255.255 192.168.0.0 192.168.255.255 100.64.0.0 \
            100.127.255.255 fc00:: fdff::1";
        let special = "0.0.0.0 0.255.255.255 127.0.0.1 127.255.255.255 169.254.0.0 169.254.255.255 192.0.0.1 \
            192.88.99.1 198.18.0.1 198.19.255.255 224.0.0.1 239.255.255.255 240.0.0.0 255.255.255.255 \
            :: ::1 fe80::1 fec0::1 ff02::1 100::1 64:ff9b:1::1 2001::1 5f00::1 ::ffff:203.0.113.1";
        let public = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 \
            168.63.129.17 198.17.255.255 198.20.0.0 203.0.113.1 223.255.255.255 2001:db8::1 2606:4700::1 64:ff9b::cb00:7101";
        for (class, addresses) in [
            (Class::Metadata, metadata),
            (Class::Private, private),
            (Class::Special, special),
            (Class::Public, public),
        ] {
            for address in addresses.split_whitespace() {
                assert_eq!(classify(address.parse().unwrap()), class, "{address}");
            }
        }
    }

    proptest! {
        #[test]
        fn no_wrapping_in_ipv6_opens_an_ipv4_address(
            range in prop::sample::select([METADATA, PRIVATE, SPECIAL].concat()),
            host: u32,
        ) {
            let IpNet::V4(range) = range else { return Ok(()) };
            let bits = range.addr().to_bits() | (host & range.hostmask().to_bits());
            let ip = Ipv4Addr::from_bits(bits);
            let hex = format!("{:x}:{:x}", bits >> 16, bits & 0xffff);
            for wrapped in [
                format!("::{ip}"),
                format!("::ffff:{ip}"),
                format!("::ffff:0:{ip}"),
                format!("64:ff9b::{ip}"),
                format!("64:ff9b:1::{ip}"),
                format!("2002:{hex}::1"),
                format!("2001:0:{hex}::1"),
                format!("2606:4700::5efe:{ip}"),
                format!("fd12::200:5efe:{ip}"),
            ] {
                let class = classify(wrapped.parse().unwrap());
                prop_assert!(matches!(class, Class::Special | Class::Metadata), "{wrapped}");
            }
        }
    }
}
