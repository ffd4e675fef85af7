//! Resolves a destination and checks each address against the rules. The gateway connects only to addresses
//! that were checked here.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use embercell_types::egress::address::behind_nat64;
use embercell_types::egress::destination::{Destination, Host};
use embercell_types::egress::ledger::{Failure, Reason};
use embercell_types::egress::rules::Rules;
use futures_util::TryStreamExt;
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use ipnet::IpNet;
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::route::RouteType;

const LOOKUP_DEADLINE: Duration = Duration::from_secs(15);
/// The most addresses to use of each family, IPv4 and IPv6.
const MAX_ADDRESSES: usize = 8;

pub struct Resolver {
    dns: TokioResolver,
    routes: rtnetlink::Handle,
}

impl Resolver {
    /// Reads /etc/hosts, and /etc/resolv.conf if `servers` is empty. The resolver opens no file after this
    /// call.
    pub fn open(servers: &[SocketAddr]) -> io::Result<Self> {
        let server = |address: &SocketAddr| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            server
        };
        let servers = match (servers, hickory_resolver::system_conf::read_system_conf()) {
            ([], Ok((system, _))) => system.name_servers,
            // Use localhost, as libc does when resolv.conf names no server.
            ([], Err(_)) => vec![server(&(Ipv4Addr::LOCALHOST, 53).into())],
            _ => servers.iter().map(server).collect(),
        };
        let config = ResolverConfig::from_name_servers(servers);
        let mut builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        builder.options_mut().ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
        let (connection, routes, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        Ok(Self { dns: builder.build().map_err(io::Error::other)?, routes })
    }

    /// Returns the addresses unchecked, IPv4 first. Use this for a host that the operator chose, and
    /// [`Self::judge`] for a sandbox's destination.
    pub async fn resolve(&self, host: &Host) -> Result<Vec<IpAddr>, Failure> {
        let name = match host {
            Host::Address(address) => return Ok(vec![*address]),
            // The final dot stops a search domain from being appended.
            Host::Name(name) => {
                hickory_proto::rr::Name::from_ascii(format!("{name}.")).map_err(|_| Failure::NameNotFound)?
            }
        };
        match tokio::time::timeout(LOOKUP_DEADLINE, self.dns.lookup_ip(name)).await {
            Ok(Ok(found)) => {
                let family = |is_v4| {
                    found.iter().filter(move |address| address.is_ipv4() == is_v4).take(MAX_ADDRESSES)
                };
                Some(family(true).chain(family(false)).collect::<Vec<_>>())
                    .filter(|addresses| !addresses.is_empty())
                    .ok_or(Failure::NameNotFound)
            }
            Ok(Err(error)) if error.is_no_records_found() => Err(Failure::NameNotFound),
            _ => Err(Failure::LookupFailed),
        }
    }

    /// Resolves `destination` and checks each address. The destination must have passed [`Rules::check`], so
    /// that a refused name is never looked up.
    pub async fn check_destination(
        &self,
        rules: &Rules,
        destination: &Destination,
    ) -> Result<Vec<(IpAddr, Result<(), Reason>)>, Failure> {
        let mut verdicts = Vec::new();
        for address in self.resolve(&destination.host).await? {
            let mut verdict = rules.check_address(destination, address);
            if verdict.is_ok() && self.is_the_hosts(address).await? {
                verdict = Err(Reason::HostAddress);
            }
            verdicts.push((address, verdict));
        }
        Ok(verdicts)
    }

    pub async fn is_the_hosts(&self, address: IpAddr) -> Result<bool, Failure> {
        for form in [address].into_iter().chain(behind_nat64(address)) {
            if self.is_routed_to_the_host(form).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Asks the kernel's routing table, which also covers addresses that no device lists and ones that were
    /// only just added.
    async fn is_routed_to_the_host(&self, address: IpAddr) -> Result<bool, Failure> {
        let query = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(address, IpNet::from(address).prefix_len());
        let query = query.map_err(|_| Failure::Unreachable)?.build();
        let no_route = [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EACCES, libc::EINVAL, libc::EOPNOTSUPP];
        match std::pin::pin!(self.routes.route().get(query).execute()).try_next().await {
            Ok(Some(route)) => Ok(route.header.kind != RouteType::Unicast),
            // An address with no route is not the host's, and a proxy may still reach it.
            Err(rtnetlink::Error::NetlinkError(error)) if no_route.contains(&-error.raw_code()) => Ok(false),
            _ => Err(Failure::Unreachable),
        }
    }
}
