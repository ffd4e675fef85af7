//! The names under which guests are served.

use uuid::Uuid;

/// A name below the guests' domain.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum GuestHost {
    Port { sandbox: Uuid, port: u16 },
    Unknown,
}

impl GuestHost {
    /// Returns `None` if `host` is not below `domain`.
    pub fn parse(host: &str, domain: &str) -> Option<Self> {
        let name = host.split(':').next()?.trim_end_matches('.').to_ascii_lowercase();
        let label = name.strip_suffix(domain)?.strip_suffix('.')?;
        let found = label
            .split_once('-')
            .and_then(|(port, id)| Some((port.parse::<u16>().ok()?, id.parse::<Uuid>().ok()?)));
        // One spelling only, so that a port has one origin.
        let found = found.filter(|(port, sandbox)| label == format!("{port}-{sandbox}"));
        Some(found.map_or(Self::Unknown, |(port, sandbox)| Self::Port { sandbox, port }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_below_the_domain_is_a_guests_and_only_one_spelling_is_a_port() {
        let sandbox = Uuid::now_v7();
        let parse = |host: String| GuestHost::parse(&host, "sandbox.localhost");
        for host in
            [format!("80-{sandbox}.sandbox.localhost"), format!("80-{sandbox}.SANDBOX.localhost.:7070")]
        {
            assert_eq!(parse(host), Some(GuestHost::Port { sandbox, port: 80 }));
        }
        for label in [
            format!("080-{sandbox}"),
            format!("80-{}", sandbox.simple()),
            format!("x.80-{sandbox}"),
            "api".into(),
        ] {
            assert_eq!(parse(format!("{label}.sandbox.localhost")), Some(GuestHost::Unknown));
        }
        for host in ["localhost:7070", "sandbox.localhost", "mysandbox.localhost", "[::1]:7070"] {
            assert_eq!(parse(host.into()), None);
        }
    }
}
